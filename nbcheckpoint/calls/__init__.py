"""Caching of the slow and paid calls that a cell makes, with no decorator."""
