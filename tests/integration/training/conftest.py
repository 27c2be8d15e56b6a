import pytest
from preloaded_shell import PreloadedShell

_MODULES = ("transformers.trainer", "lightning", "keras", "optuna", "sklearn.linear_model")


@pytest.fixture(scope="session")
def shell():
    """Yield a shell whose sessions start with the training libraries imported."""
    preloaded_shell = PreloadedShell(_MODULES)
    yield preloaded_shell
    preloaded_shell.close()
