"""The fast test for a setter agrees with the analysis of its bytecode."""

import argparse
import inspect
import logging
import urllib.request
from types import CodeType

import pytest

from nbcheckpoint.tracking.state_writes import (
    find_configured_state,
    is_named_like_setter,
    may_write_state,
)


def iter_functions(code):
    for constant in code.co_consts:
        if type(constant) is CodeType:
            if constant.co_flags & inspect.CO_OPTIMIZED:
                yield constant
            yield from iter_functions(constant)


@pytest.mark.parametrize("module", [argparse, logging, urllib.request])
def test_rejected_function_configures_nothing(module):
    functions = iter_functions(compile(inspect.getsource(module), "", "exec"))
    rejected = [code for code in functions if not may_write_state(code)]
    setters = [code for code in rejected if find_configured_state(code).paths]
    assert rejected
    assert [code.co_qualname for code in setters if not is_named_like_setter(code)] == []


@pytest.mark.parametrize(
    ("source", "is_candidate"),
    [
        ("def __init__(self, a): self.a = a; self.b = 1", False),
        ("def __init__(self, a): self.a = a; state.a = a", True),
        ("def collect(a): items.append(a)", False),
        ("def draw(**options): return options.pop('color')", False),
        ("def size(self): self._size = 1; return self._size", False),
        ("def forget(name): names.pop(name)", True),
        ("def apply(name, value): setattr(state, name, value)", True),
    ],
)
def test_candidates(source, is_candidate):
    [code] = iter_functions(compile(source, "", "exec"))
    assert may_write_state(code) == is_candidate
