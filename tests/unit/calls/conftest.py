"""Cells whose calls are cached, without a kernel and without a checkpoint of their own."""

from functools import partial
from textwrap import dedent
from typing import NamedTuple

import pytest

from nbcheckpoint.cache.context import context_providers, run_cell_end_callbacks
from nbcheckpoint.cache.occurrences import restart_numbering
from nbcheckpoint.calls.run import CallRun
from nbcheckpoint.calls.workers import PoolCallCache
from nbcheckpoint.tracking import random_state
from tests.unit.cache.harness import notebook  # noqa: F401  A fixture.


class CellOutcome(NamedTuple):
    work: list[str]
    warnings: list[str]
    run: CallRun


class CallingNotebook:
    """A notebook in which `work(label)` logs a label, and `pay()` makes a call a paid one."""

    def __init__(self, in_process_notebook, log_file):
        self.notebook = in_process_notebook
        self._log_file = log_file
        self.restart()

    def restart(self, setup=""):
        self.notebook.restart()
        self.variables = self.notebook.variables
        self.execute(f"""
            import functools, os, time, nbcheckpoint
            def work(label="ran"):
                os.write({self._log_file.fileno()}, f"{{label}}\\n".encode())
            pay = functools.partial(nbcheckpoint.spend, 0.01)
        """)
        self.execute(setup)

    def execute(self, source):
        exec(compile(dedent(source), "<cell>", "exec"), self.variables)

    def run_cell(self, source, **options):
        warnings = []
        request = self.notebook.make_request(source, **options)
        cache = PoolCallCache.from_cell(request, lambda _, text: warnings.append(text))
        restart_numbering()
        self.take_work()
        try:
            with cache:
                self.execute(source)
        finally:
            run_cell_end_callbacks()
        return CellOutcome(self.take_work(), warnings, cache.run)

    def run_twice(self, setup, source):
        """Run `source` after `setup` in two new namespaces, and return the second outcome."""
        self.restart(setup)
        self.run_cell(source)
        self.restart(setup)
        return self.run_cell(source)

    def take_work(self):
        self._log_file.seek(0)
        labels = self._log_file.read().decode().split()
        self._log_file.truncate(0)
        return labels


@pytest.fixture
def cells(notebook, tmp_path_factory, monkeypatch):  # noqa: F811
    for generator in random_state.GENERATORS.values():
        monkeypatch.setattr(generator, "was_seeded", False)
    context_providers.append(partial(getattr, notebook, "context"))
    with open(tmp_path_factory.mktemp("log") / "work.log", "a+b", buffering=0) as log_file:
        yield CallingNotebook(notebook, log_file)
    context_providers.pop()
