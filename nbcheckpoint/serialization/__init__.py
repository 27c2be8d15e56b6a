"""Fingerprinting, pickling and in-place restoration of live Python objects."""
