"""Checkpointed cells: lookup, migration and execution."""
