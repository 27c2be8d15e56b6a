from tests.unit.cache.harness import notebook  # noqa: F401  A fixture.
