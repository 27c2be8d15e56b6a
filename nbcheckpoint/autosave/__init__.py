"""Autosave: saves the variables that changed after each cell. `restore.autosave` loads them."""
