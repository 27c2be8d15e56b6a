"""Tracking of the files and directories that code reads, lists, tests for and writes."""
