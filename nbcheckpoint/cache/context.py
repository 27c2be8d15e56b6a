"""The request for a cached result, its options, and the context in which its code runs."""

import hashlib
import json
import secrets
import sys
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from pathlib import Path

from nbcheckpoint.remote.sync import open_store
from nbcheckpoint.serialization.scopes import NOTEBOOK_SCOPE, Scopes
from nbcheckpoint.storage.checksums import ProgressCallback, throttle_progress
from nbcheckpoint.storage.store import NO_NOTEBOOK, Store, make_series_name
from nbcheckpoint.storage.writer import Destination
from nbcheckpoint.tracking.files.digests import FileDigests
from nbcheckpoint.tracking.outputs import OutputSink
from nbcheckpoint.tracking.resolver import InputResolver

# A random token that distinguishes the checkpoints of this process from those of earlier kernels.
PROCESS_ID = secrets.token_hex(4)

_CODE_DIGEST_LENGTH = 16  # hexadecimal digits
_JSON_DIGEST_LENGTH = 32


@dataclass(frozen=True)
class CacheOptions:
    """The options of `%%checkpoint` and `@step`.

    Attributes:
        force: Run even if a valid result is stored.
        ignore: Names and patterns of inputs to exclude from the key.
        depends: Paths and patterns of files to include in the key.
        skip: Names of variables not to save.
        expires: The age in seconds after which a result is invalid, or None for no limit.
        version: The user's version number, which is part of the key and selects migrations.
        require: An expression that must be true for a result to be saved or restored.
        every_items: The number of loop items between snapshots, or 0 for automatic.
        every_seconds: The time between snapshots, or 0 for automatic.
        pause_after: The number of loop items after which to pause, or None.
        is_automatic: The code is an unmarked cell or its call, to which stricter rules apply. This
            is part of the key.
    """

    force: bool = False
    ignore: tuple[str, ...] = ()
    depends: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()
    expires: float | None = None
    version: int = 1
    require: str = ""
    every_items: int = 0
    every_seconds: float = 0
    pause_after: int | None = None
    is_automatic: bool = False

    def has_expired(self, created_at: float) -> bool:
        """Return whether a result saved at the Unix time `created_at` is older than `expires`."""
        return self.expires is not None and time.time() - created_at > self.expires


def _discard_status(text: str) -> None:
    """Do nothing with `text`, because there is no status line."""


@dataclass
class ExecutionContext:
    """The store, the variables and the display that code runs against.

    Attributes:
        store: Where results are looked up and saved.
        notebook: The notebook's name in `store`, or `NO_NOTEBOOK` for a script.
        scopes: The namespaces that hold the user's variables.
        show_status: Replaces the text of the status line.
        cell_id: The front end's id of the running cell, if known.
        output_sink: Where outputs are intercepted and replayed.
    """

    store: Store
    notebook: str
    scopes: Scopes
    show_status: Callable[[str], None] = _discard_status
    cell_id: str = ""
    output_sink: OutputSink = field(default_factory=OutputSink)

    def create_resolver(self) -> InputResolver:
        """Return a new resolver for the current state of the inputs."""

        def show_hashing_progress(path: str, fraction: float) -> None:
            self.show_status(f"reading {path}, {fraction:.0%}")

        file_digests = FileDigests(self.store, show_hashing_progress)
        resolver = InputResolver(self.scopes, self.store, file_digests)
        resolver.notebook = self.notebook
        resolver.get_names_digest(NOTEBOOK_SCOPE)  # Memoize it before a run defines more names.
        return resolver

    def create_progress_callback(self, activity: str) -> ProgressCallback:
        """Return a callback that shows `activity` and a percentage if the activity is slow."""
        return throttle_progress(lambda fraction: self.show_status(f"{activity}, {fraction:.0%}"))


@dataclass
class CacheRequest:
    """Code whose result is to be looked up, or else computed and stored.

    Attributes:
        context: Where the code runs.
        name: The name under which the result is listed.
        source: The code as the user wrote it, for display.
        normalized_code: The code without comments and layout, which is part of the key.
        literals: The string literals in the code, which may hold secrets.
        is_named: Whether the user chose `name`. Otherwise each code has a series of its own.
        options: The user's options.
        loop_variables: The names of variables to list after the others.
        series: The series in the store. By default, it is derived from `name`.
    """

    context: ExecutionContext
    name: str
    _: KW_ONLY
    source: str = ""
    normalized_code: str = ""
    literals: Sequence[str] = ()
    is_named: bool = True
    options: CacheOptions = field(default_factory=CacheOptions)
    loop_variables: Collection[str] = ()
    series: str = ""

    @cached_property
    def code_digest(self) -> str:
        """The digest of the name, the normalized code and the version."""
        return compute_json_digest(self._list_code_fields())[:_CODE_DIGEST_LENGTH]

    @property
    def destination(self) -> Destination:
        """Where the results of this request are stored."""
        context = self.context
        series = self.series or make_series_name(
            self.name, "" if self.is_named else self.code_digest
        )
        return Destination(
            context.store, series, self.code_digest, context.notebook, context.cell_id
        )

    def compute_key(self, labeled_inputs: Mapping[str, str]) -> str:
        """Return the cache key of this code with `labeled_inputs`, the digests by stored label."""
        return compute_json_digest([*self._list_code_fields(), sorted(labeled_inputs.items())])

    def _list_code_fields(self) -> list[object]:
        code_fields: list[object] = [self.name, self.normalized_code]
        if self.options.version > 1:  # Stored digests omit the default version.
            code_fields.append(self.options.version)
        if self.options.is_automatic:
            code_fields.append("automatic")
        return code_fields


# Front ends append a function that returns their context. The last one is used.
context_providers: list[Callable[[], ExecutionContext]] = []

# Functions that release what is cached between the calls of one cell.
cell_end_callbacks: list[Callable[[], None]] = []


def get_current_context() -> ExecutionContext:
    """Return the context of the notebook, or else that of a script in the working directory."""
    if context_providers:
        return context_providers[-1]()
    scopes = Scopes(vars(sys.modules[NOTEBOOK_SCOPE]))
    return ExecutionContext(open_store(Path.cwd()), NO_NOTEBOOK, scopes)


def run_cell_end_callbacks() -> None:
    """Call each function in `cell_end_callbacks`."""
    for callback in cell_end_callbacks:
        callback()


def compute_json_digest(value: object) -> str:
    """Return a hexadecimal digest of the JSON encoding of `value`."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:_JSON_DIGEST_LENGTH]
