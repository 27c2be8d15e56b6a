"""The functions that run when a stored pickle is loaded or patched, grouped by object type."""
