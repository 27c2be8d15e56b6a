"""The child process of `export`, which writes variables as files that need no nbcheckpoint."""

import json
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, override

import numpy as np
lazy import zarr

from nbcheckpoint.cache.context import ExecutionContext
from nbcheckpoint.errors import CheckpointError, summarize_error
from nbcheckpoint.formatting import format_list
from nbcheckpoint.management.export import ExportRequest, ExportResponse
from nbcheckpoint.restore.operations import restore_rows
from nbcheckpoint.serialization.containers import find_json_containers
from nbcheckpoint.serialization.function_source import StoredCode
from nbcheckpoint.serialization.pickler import PortablePickler
from nbcheckpoint.serialization.rebuild import describe_missing_code, get_placeholder_target
from nbcheckpoint.serialization.scopes import NOTEBOOK_SCOPE, UNBOUND, Scopes
from nbcheckpoint.serialization.secrets import SecretRegistry, decrypt_secrets
from nbcheckpoint.storage.catalog import select_rows
from nbcheckpoint.storage.store import Store
from nbcheckpoint.tracking.resolver import InputResolver

_ZARR_DTYPE_KINDS = "biufcmMU"
_LONG_DOUBLE_DTYPE_CHARS = "gG"  # Zarr has no such types.


def main() -> None:
    """Export as the JSON in the first argument requests; write the response to the second."""
    request_json, response_path = sys.argv[1:]
    try:
        response = _export_checkpoint(json.loads(request_json))
        Path(response_path).write_text(json.dumps(response))
    except (CheckpointError, OSError) as error:
        sys.exit(" ".join(summarize_error(error).splitlines()))


class _PlaceholderRegistry(SecretRegistry):
    """A registry that reveals no live secret. It decrypts inferred ones, which may be data."""

    @override
    def reveal_secrets(self, text: str, candidates: Iterable[str] = ()) -> str:
        return decrypt_secrets(text)


class _ExportContext(ExecutionContext):
    """A context in which secrets are loaded as their placeholders."""

    @override
    def create_resolver(self) -> InputResolver:
        resolver = super().create_resolver()
        resolver.secrets = _PlaceholderRegistry(self.scopes.notebook)
        return resolver


class _StandalonePickler(PortablePickler):
    """A pickler that, unlike `joblib.dump`, stores the notebook's definitions by value."""

    @override
    def reducer_override(self, obj: Any) -> Any:
        code = get_placeholder_target(obj) or obj
        if isinstance(code, StoredCode):
            raise CheckpointError(describe_missing_code([code.qualified_name]))
        module = getattr(obj, "__module__", "") if callable(obj) else ""
        if str(module).partition(".")[0] == "nbcheckpoint":
            raise CheckpointError("it cannot be opened without nbcheckpoint")
        return super().reducer_override(obj)


def _export_checkpoint(request: ExportRequest) -> ExportResponse:
    """Restore the checkpoint of `request` into `__main__`, and write its variables."""
    scopes = Scopes(vars(sys.modules[NOTEBOOK_SCOPE]))
    context = _ExportContext(Store(Path(request["store_directory"])), request["notebook"], scopes)
    # An unfinished run that no journal names is listed only for the whole store.
    row = select_rows(context.store, None, [request["checkpoint_id"]])[-1]
    report = restore_rows(
        context, [row], allow_version_mismatch=request["allow_version_mismatch"], is_explicit=True
    )
    if report.failures:
        raise CheckpointError(report.failures[0].cause)
    manifest = row.current.manifest
    values = {
        variable["name"]: value
        for variable in manifest.variables
        if (value := scopes.get_value(variable["name"])) is not UNBOUND
    }
    # The response has its own fields for the restored and the unsaved variables.
    notes = [line for line in report.lines if not line.is_summary and not line.lists_unsaved]
    if not values:
        losses = "; ".join(note.text for note in notes if note.is_loss)
        raise CheckpointError(losses or "it holds no variables.")
    response = write_variables(values, Path(request["output_directory"]))
    response["skipped"] = manifest.unsaved | response["skipped"]
    response["notes"] = [note.text for note in notes]
    return response


def write_variables(values: dict[str, Any], output_directory: Path) -> ExportResponse:
    """Write each of `values` to a file of its own in `output_directory`.

    A value that cannot be serialized is skipped. No file appears until all are written.

    Raises:
        CheckpointError: A file exists already, or a name in `values` is not a variable name.
        OSError: A write failed.
    """
    filenames = _choose_filenames(values)
    existing = [name for name in filenames.values() if os.path.lexists(output_directory / name)]
    if existing:
        raise CheckpointError(
            f"{output_directory} has {format_list(existing)} already. Specify another directory."
        )
    output_directory.mkdir(parents=True, exist_ok=True)
    response = ExportResponse(files={}, skipped={}, notes=[])
    with tempfile.TemporaryDirectory(prefix=".exporting-", dir=output_directory) as staging:
        for variable_name, filename in filenames.items():
            try:
                _write_value(Path(staging, filename), values[variable_name])
            except OSError:
                raise
            except Exception as error:
                response["skipped"][variable_name] = summarize_error(error)
            else:
                response["files"][variable_name] = filename
        for filename in response["files"].values():
            Path(staging, filename).rename(output_directory / filename)
    return response


def _choose_filenames(values: dict[str, Any]) -> dict[str, str]:
    """Return a filename for each of `values` that is unique on a case-insensitive file system.

    Where names collide, as `X` and `x` do, a callable gets the numbered one.
    """
    filenames = {}
    use_counts = Counter[str]()
    for name, value in sorted(values.items(), key=lambda item: callable(item[1])):
        if not all(map(str.isidentifier, name.split("."))):
            raise CheckpointError(f"{name!r} is not a variable's name.")
        suffix = _choose_suffix(value)
        folded_filename = f"{name}{suffix}".casefold()
        use_counts[folded_filename] += 1
        use_count = use_counts[folded_filename]
        filenames[name] = f"{name}-{use_count}{suffix}" if use_count > 1 else f"{name}{suffix}"
    return filenames


def _choose_suffix(value: Any) -> str:
    """Return the suffix of the most portable file format that represents `value` exactly."""
    if type(value) is np.ndarray and value.size and value.ndim:
        dtype = value.dtype
        if dtype.kind in _ZARR_DTYPE_KINDS and dtype.char not in _LONG_DOUBLE_DTYPE_CHARS:
            return ".zarr"
        return ".joblib"
    return ".joblib" if find_json_containers(value) is None else ".json"


def _write_value(path: Path, value: Any) -> None:
    """Write `value` to `path`, in the format that its suffix names."""
    if path.suffix == ".zarr":
        zarr.create_array(str(path), data=value)
    elif path.suffix == ".json":
        path.write_text(json.dumps(value, indent=1))
    else:
        with open(path, "wb") as file:
            _StandalonePickler(file).dump(value)
