"""Reconstruction of the annotations that a cell's annotated assignments set.

IPython compiles each top-level statement separately. One that contains an annotated assignment
replaces the notebook's `__annotate__` function. That function is not saved; it is compiled again
from annotations without values, which evaluate nothing.
"""

import ast
from collections.abc import Collection
from typing import NamedTuple

from nbcheckpoint.instrumentation.safepoints import InstrumentedCode


class CompileMode(NamedTuple):
    """How the shell compiles a cell."""

    as_one_module: bool = False  # as `%%time` does
    string_annotations: bool = False  # `from __future__ import annotations` is in effect


def get_annotation_sources(
    code: InstrumentedCode, passed_indexes: Collection[int], mode: CompileMode
) -> list[str]:
    """Return the source of modules that set the annotations that a run of `code` has set.

    Args:
        passed_indexes: The indexes of the safepoints that the run has reached.
        mode: How `code` was compiled.
    """
    modules: dict[ast.stmt | None, list[str]] = {}
    started: set[ast.stmt | None] = {None}
    for safepoint in code.safepoints:
        statement = safepoint.next_statement
        blocks = safepoint.enclosing_blocks
        top_level = blocks[1].owner if len(blocks) > 1 else statement
        has_run = safepoint.index in passed_indexes
        if has_run:
            started.add(top_level)
        if isinstance(statement, ast.AnnAssign) and statement.simple:
            line = ast.unparse(ast.AnnAssign(statement.target, statement.annotation, None, 1))
            lines = modules.setdefault(None if mode.as_one_module else top_level, [])
            lines.append(line if has_run else f"if False: {line}")
    header = ["from __future__ import annotations"] if mode.string_annotations else []
    return ["\n".join(header + lines) for key, lines in modules.items() if key in started]
