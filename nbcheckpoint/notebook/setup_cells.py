"""Finds what a kernel lacks in order to run checkpointed cells, and the cells that define it."""

import ast
import builtins
import symtable
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress

from IPython.core.inputtransformer2 import TransformerManager
from IPython.utils.text import EvalFormatter

from nbcheckpoint.notebook.magic_line import split_cell
from nbcheckpoint.storage.catalog import CatalogRow
from nbcheckpoint.tracking.inputs import (
    UNDEFINED_DIGEST,
    InputKind,
    parse_inputs,
    parse_keys,
    select_names,
)


def list_missing_inputs(rows: Iterable[CatalogRow], namespace: Container[str]) -> list[str]:
    """Return the variables that the runs of `rows` read, and that `namespace` lacks."""
    names: list[str] = []
    for row in rows:
        manifest = row.current.summary
        inputs = parse_inputs(manifest.inputs)
        keys = [key for key, digest in inputs.items() if digest != UNDEFINED_DIGEST]
        names += select_names(InputKind.VARIABLE, [*keys, *parse_keys(manifest.ignored_inputs)])
    return _select_missing(names, namespace)


def list_missing_arguments(source: str, namespace: Container[str]) -> list[str]:
    """Return the variables that the magic's line of the cell `source` expands, as in `fold{i}`."""
    arguments, _ = split_cell(source) or ("", "")
    names: list[str] = []
    with suppress(ValueError, SyntaxError):  # Running the cell reports it.
        for _, expression, _, _ in EvalFormatter().parse(arguments):
            nodes = ast.walk(ast.parse(expression or ""))
            names += (node.id for node in nodes if isinstance(node, ast.Name))
    return _select_missing((name for name in names if name not in vars(builtins)), namespace)


def find_defining_cells(names: Iterable[str], sources: Sequence[str]) -> dict[int, list[str]]:
    """Group `names` by the index in `sources` of the first cell that binds them."""
    remaining_names = dict.fromkeys(names)
    names_by_index = {}
    for index, source in enumerate(sources):
        bound_names = _list_bound_names(source) if remaining_names else set()
        if defined_names := [name for name in remaining_names if name in bound_names]:
            names_by_index[index] = defined_names
            remaining_names = dict.fromkeys(
                name for name in remaining_names if name not in bound_names
            )
    return names_by_index


def _list_bound_names(source: str) -> set[str]:
    code = TransformerManager().transform_cell((split_cell(source) or ("", source))[1])
    try:
        symbols = symtable.symtable(code, "<cell>", "exec").get_symbols()
    except SyntaxError:
        return set()
    return {symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()}


def _select_missing(names: Iterable[str], namespace: Container[str]) -> list[str]:
    return [name for name in dict.fromkeys(names) if name.isidentifier() and name not in namespace]
