"""Cache tests that run a cell in two kernels and compare the result with uncached execution."""

import itertools
from dataclasses import dataclass
from textwrap import dedent

from notebook_driver import Notebook

_case_numbers = itertools.count()
# Starting two kernels for each case is ten times slower.
_RESET_CODE = """
    __import__("kernel_reset").reset_kernel(get_ipython(), {root!r}, {directory!r})
    from probe import work
"""


@dataclass
class RerunCase:
    """A cell to run twice. Afterwards `expression` must have the same value as without caching."""

    setup: str
    body: str
    expression: str
    new_setup: str | None = None
    new_body: str | None = None
    file_setup: str = ""  # code that runs in the working directory before the first run
    new_file_setup: str = ""  # code that runs there between the two runs
    reason: str = ""  # expected substring of the second run's status line
    options: str = ""


def _fill_variants(template):
    return [template.replace("@@", digit) for digit in "12"]


def vary_setup(setup, body, reason="", *, expression="y", file_setup=""):
    """Return a case in which `@@` in `setup` is 1 for the first run and 2 for the second."""
    first, second = _fill_variants(setup)
    return RerunCase(first, body, expression, second, file_setup=file_setup, reason=reason)


def vary_files(file_setup, setup, body, reason="", options=""):
    """Return a case in which `@@` in `file_setup` is 1 for the first run and 2 for the second."""
    first, second = _fill_variants(file_setup)
    return RerunCase(
        setup, body, "y", file_setup=first, new_file_setup=second, reason=reason, options=options
    )


def make_cell(body, line="demo"):
    """Return a `%%checkpoint` cell with the arguments `line`, which logs its execution."""
    return f"%%checkpoint {line}\nwork()\n{dedent(body)}"


class KernelPair:
    """Two processes with different hash seeds, which share one notebook and its store."""

    def __init__(self, directory, home):
        self.directory = directory
        self.first, self.second = Notebook(directory, home), Notebook(directory, home)

    def reset(self, kernel, directory):
        kernel.run(_RESET_CODE.format(root=str(self.directory), directory=str(directory)))

    def run_uncached(self, case):
        """Return the `repr` of `case.expression` after running the cell without checkpoints."""
        directory = self.create_directory(case.file_setup)
        self._run_file_setup(directory, case.new_file_setup)
        self.reset(self.first, directory)
        self.first.run(case.new_setup or case.setup or "pass")
        self.first.run(case.new_body or case.body)
        return self.first.evaluate_repr(case.expression)

    def run_twice(self, case):
        """Run `case` in both kernels, check the final value, and return the second result."""
        expected = self.run_uncached(case)
        directory = self.create_directory(case.file_setup)
        line = f"{directory.name} {case.options}"
        self.reset(self.first, directory)
        self.first.run(case.setup or "pass")
        self.first_result = self.first.run(make_cell(case.body, line))
        assert self.first_result.work == ["ran"]
        assert ": saved " in self.first_result.text, self.first_result.text
        self.first_value = self.first.evaluate_repr(case.expression)
        self.reset(self.first, directory)
        self._run_file_setup(directory, case.new_file_setup)
        self.reset(self.second, directory)
        self.second.run(case.new_setup or case.setup or "pass")
        result = self.second.run(make_cell(case.new_body or case.body, line))
        self.second_value = self.second.evaluate_repr(case.expression)
        assert self.second_value == expected, f"wrong value after: {result.text}"
        assert case.reason in result.text
        self.last_directory = directory
        return result

    def assert_hits(self, case):
        result = self.run_twice(case)
        assert result.work == [], f"expected a cache hit: {result.text}"
        if not case.new_setup and not case.new_file_setup:
            assert self.first_value == self.second_value, (
                "tracking changed the result of the first run"
            )

    def assert_misses(self, case, same_value=False):
        result = self.run_twice(case)
        assert result.work == ["ran"]
        assert same_value or self.first_value != self.second_value, (
            "both runs produce the same value, so the case cannot detect a stale hit"
        )

    def _run_file_setup(self, directory, code):
        if code:
            prelude = f"import os\nfrom pathlib import Path\nos.chdir({str(directory)!r})\n"
            self.first.run(f"exec({prelude + dedent(code)!r}, {{}})")

    def create_directory(self, file_setup=""):
        directory = self.directory / f"case{next(_case_numbers)}"
        directory.mkdir()
        self._run_file_setup(directory, file_setup)
        return directory
