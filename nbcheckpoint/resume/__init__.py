"""Snapshots of an unfinished run, and resumption from them."""
