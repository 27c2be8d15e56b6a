"""The adapters for specific types, and the registry that selects one for a class."""
