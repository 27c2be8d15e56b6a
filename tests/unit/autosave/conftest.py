from tests.unit.autosave.harness import autosaved  # noqa: F401  A fixture.
from tests.unit.cache.harness import notebook  # noqa: F401  A fixture.
