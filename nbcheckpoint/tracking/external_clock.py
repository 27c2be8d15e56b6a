"""Finds the reads of the date in code that is not the run's bytecode: commands, scripts and SQL."""

import re
import warnings
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import lru_cache

from nbcheckpoint.serialization.clock import ClockUse, analyze_clock_use, is_date_query
from nbcheckpoint.tracking.files.command_source import MAX_SCRIPT_CHARACTERS

_DATE_USE = ClockUse.READ | ClockUse.DATE
SQL_STATEMENT_PATTERN = re.compile(
    r"(?i)\s*+(--[^\n]*+\s*+)*+(select|with|insert|create|update|delete|merge)\s"
)
# The program `date`, unless its format is a time of day or a number of seconds.
_DATE_COMMAND_PATTERN = re.compile(
    r"""(^|[;|&`]|\$\(|\s-c\s)\s*(/[\w/]*/)?date(?=$|[\s;|&`)])"""
    r"""(?!(\s+-u)?\s+["']?\+([^%\s]*%[sNHIMSTR])+[^%]*$)"""
)
_SHELL_LOG_PATTERN = re.compile(r"\s*(#|(echo|printf)\s[^>|;&]*$)")


def find_external_clock_use(
    commands: Collection[str], paths: Iterable[str], values: Iterable[object]
) -> ClockUse:
    """Return the use of the clock by `commands`, by scripts at `paths` and by SQL in `values`."""
    use = ClockUse(0)
    for command in commands:
        use |= _analyze_source(command, ".sh")
    suffixes = (".sql", ".sh", ".py") if commands else (".sql",)
    for path in (path for path in paths if path.endswith(suffixes)):
        with suppress(OSError), open(path, errors="replace") as file:
            use |= _analyze_source(file.read(MAX_SCRIPT_CHARACTERS), path[path.rindex(".") :])
    if has_date_query(values):
        use |= _DATE_USE | ClockUse.UTC
    return use


def has_date_query(values: Iterable[object]) -> bool:
    """Return whether one of `values` is an SQL statement that reads the date."""
    return any(
        SQL_STATEMENT_PATTERN.match(value) and is_date_query(value)
        for value in values
        if type(value) is str
    )


@lru_cache(maxsize=32)
def _analyze_source(source: str, suffix: str) -> ClockUse:
    """Return the use of the clock by `source`, whose language the file name `suffix` denotes."""
    if suffix == ".py":
        with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
            use = analyze_clock_use(frozenset([compile(source, "<script>", "exec")]))
            if ClockUse.DATE in use:
                return use
    elif is_date_query(source) or (suffix == ".sh" and any(map(_runs_date, source.splitlines()))):
        return _DATE_USE | ClockUse.UTC
    return ClockUse(0)


def _runs_date(line: str) -> bool:
    """Return whether the shell command `line` gets the date, other than for a log message."""
    return bool(_DATE_COMMAND_PATTERN.search(line)) and not _SHELL_LOG_PATTERN.match(line)
