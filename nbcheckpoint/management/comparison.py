"""What distinguishes the versions of one checkpoint: their inputs, their code and their results.

The keys of the `TypedDict`s are public.
"""

import difflib
from collections.abc import Sequence
from itertools import islice
from typing import TypedDict

from nbcheckpoint.storage.checkpoint import Checkpoint
from nbcheckpoint.storage.manifest import CheckpointKind, Manifest

_CODE_COLUMN = "(code)"
_MAX_COLUMN_COUNT = 12  # of inputs, and of results
_MAX_DIFF_LINES = 200
_COMPARED_INPUT_KINDS = ("variable", "file", "environment", "package")
_SCALAR_TYPE_PREFIXES = ("int", "uint", "float", "complex", "bool", "str", "Decimal", "Fraction")


class ComparedVersion(TypedDict):
    """The values of one version, by column. A version lacks the columns that do not apply to it.

    An input without a short value has `#1`, `#2` and so on, which are equal for equal values.
    """

    id: str
    inputs: dict[str, str]
    results: dict[str, str]


class Comparison(TypedDict):
    """A table of versions, with the inputs and the scalar results that differ between them."""

    inputs: list[str]
    results: list[str]
    versions: list[ComparedVersion]


def compare_versions(versions: Sequence[Checkpoint]) -> Comparison:
    """Return the table for the complete results of cells among `versions`, newest first."""
    manifests = {
        version.id: version.summary
        for version in versions
        if version.summary.key and version.kind is CheckpointKind.CELL
    }
    digests = {key: _read_input_digests(manifest) for key, manifest in manifests.items()}
    results = {key: _read_scalar_results(manifest) for key, manifest in manifests.items()}
    input_names = _list_differing_columns(list(digests.values()))
    result_names = _list_differing_columns(list(results.values()))
    numbers: dict[str, dict[str, int]] = {name: {} for name in input_names}
    rows: list[ComparedVersion] = []
    for key, manifest in reversed(manifests.items()):  # A new version changes no earlier number.
        inputs = {}
        for name in filter(digests[key].__contains__, input_names):
            number = numbers[name].setdefault(digests[key][name], len(numbers[name]) + 1)
            inputs[name] = str(manifest.input_values.get(name, f"#{number}"))
        values = {name: results[key][name] for name in result_names if name in results[key]}
        rows.append({"id": key, "inputs": inputs, "results": values})
    return {"inputs": input_names, "results": result_names, "versions": rows[::-1]}


def format_code_diff(version: Checkpoint, current: Checkpoint) -> str:
    """Return the lines that turn the code of `current` into that of `version`, if they differ."""
    if not (version.summary.key and current.summary.key):
        return ""
    sources = (checkpoint.summary.code.strip().splitlines() for checkpoint in (current, version))
    lines = difflib.unified_diff(next(sources), next(sources), lineterm="", n=1)
    body = islice(lines, 3, 3 + _MAX_DIFF_LINES)  # Omit the file names and the first hunk's header.
    return "\n".join(" …" if line.startswith("@@") else line for line in body)


def _read_input_digests(manifest: Manifest) -> dict[str, str]:
    digests = {_CODE_COLUMN: manifest.code.strip()}
    for key, digest in manifest.inputs.items():
        kind, _, name = key.partition(":")
        if kind in _COMPARED_INPUT_KINDS and digest != "undefined":
            digests[name] = str(digest)
    return digests


def _read_scalar_results(manifest: Manifest) -> dict[str, str]:
    return {
        variable["name"]: str(variable["preview"])
        for variable in manifest.variables
        if str(variable["type"]).startswith(_SCALAR_TYPE_PREFIXES) and variable["preview"]
    }


def _list_differing_columns(rows: list[dict[str, str]]) -> list[str]:
    """Return the keys that have more than one value among the `rows` that have them."""
    names = dict.fromkeys(name for row in rows for name in row)
    differing = [name for name in names if len({row[name] for row in rows if name in row}) > 1]
    return differing[:_MAX_COLUMN_COUNT]
