"""Syntax tree transformations that let code be tracked, paused, and resumed at a safepoint."""
