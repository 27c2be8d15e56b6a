"""Lookup, saving, loading and migration of results, shared by cells, steps and autosave."""
