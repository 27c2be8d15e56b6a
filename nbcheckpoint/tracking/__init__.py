"""Tracking of what code depends on and does: variables, files, the process and outputs."""
