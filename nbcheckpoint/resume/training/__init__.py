"""Snapshots inside the training loops that libraries own, with one module for each library."""
