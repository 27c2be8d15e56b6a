"""Recognizes SQL that draws from its database's random generator, which no hook can observe."""

import re
from collections.abc import Iterable

from nbcheckpoint.tracking.external_clock import SQL_STATEMENT_PATTERN

_RANDOM_SQL_PATTERN = re.compile(
    r"(?i)(?<![\w.])(random|rand|uuid|newid|gen_random_uuid)\(\)|\b(using sample|tablesample)\s"
)


def has_random_fragment(strings: Iterable[str]) -> bool:
    """Return whether one of `strings`, which may be parts of a query, draws random numbers."""
    return any(map(_RANDOM_SQL_PATTERN.search, strings))


def has_random_query(values: Iterable[object]) -> bool:
    """Return whether one of `values` is an SQL statement that draws random numbers."""
    return any(
        SQL_STATEMENT_PATTERN.match(value) and _RANDOM_SQL_PATTERN.search(value)
        for value in values
        if type(value) is str
    )
