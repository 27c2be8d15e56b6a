"""Caching of individual function calls: `@step`, `map` and `Pipeline`."""
