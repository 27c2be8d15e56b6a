"""Serializing the values of a run, building its manifest, and writing both as a checkpoint."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields, replace
from itertools import islice
from secrets import token_hex
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from nbcheckpoint.cache.context import PROCESS_ID, CacheRequest, ExecutionContext
from nbcheckpoint.errors import CheckpointError, Reason, ReasonCode, summarize_error
from nbcheckpoint.formatting import format_list, format_names, format_suggestion
from nbcheckpoint.serialization.capture import Capture, CaptureRequest
from nbcheckpoint.serialization.previews import format_short_value
from nbcheckpoint.serialization.saved_state import LINKED_FILENAME, VALUES_FILENAME
from nbcheckpoint.serialization.scopes import NOTEBOOK_SCOPE
from nbcheckpoint.serialization.secrets import SecretRegistry, has_random_word, is_credential_name
from nbcheckpoint.storage.change_log import ChangeLog
from nbcheckpoint.storage.checkpoint import OUTPUTS_FILENAME, Checkpoint
from nbcheckpoint.storage.manifest import CheckpointKind, Manifest
from nbcheckpoint.storage.store import Store
from nbcheckpoint.storage.writer import CheckpointData, Destination, write_checkpoint
from nbcheckpoint.tracking.inputs import InputKey, InputKind, format_inputs, format_keys, parse_keys
from nbcheckpoint.tracking.outputs import Output
from nbcheckpoint.tracking.packages import get_package_versions
from nbcheckpoint.tracking.providers import is_ignored
from nbcheckpoint.tracking.resolver import InputResolver
from nbcheckpoint.tracking.tracker import Dependencies, DependencyTracker
lazy from nbcheckpoint.serialization.stable_pickles import ConstantPool, remove_frames

_MAX_LISTED_UNSAVED_VARIABLES = 6
_MAX_DESCRIBED_INPUTS = 100
# Omitting a value costs little, so these names count as secrets here although they are ambiguous.
_SECRET_ABBREVIATION_PATTERN = re.compile(r"(^|_)(pwd?|pass|key|pin|auth|token)($|_)", re.I)
_ARRAY_METADATA_BYTES = 1000  # an upper estimate, for one `zarr.json`


_constant_pools: WeakKeyDictionary[DependencyTracker, ConstantPool] = WeakKeyDictionary()


class CapturedResult(NamedTuple):
    """A result that is serialized in memory and not yet stored.

    Attributes:
        uncacheable_reason: Why a hit would be incorrect, or None. The manifest has its message.
    """

    manifest: Manifest
    capture: Capture
    uncacheable_reason: Reason | None


class SavedValues(NamedTuple):
    """The outcome of `save_values`.

    Attributes:
        unsaved: Why each value that was left out could not be saved, by name.
    """

    checkpoint_id: str
    unsaved: dict[str, str]


def capture_result(
    request: CacheRequest,
    resolver: InputResolver,
    dependencies: Dependencies,
    capture_request: CaptureRequest,
) -> CapturedResult:
    """Serialize the values of a run, and build its manifest.

    Args:
        request: The code that ran.
        resolver: The resolver that the run was tracked with.
        dependencies: What the run read and changed. The versions of the packages that the values
            need are added to its `inputs`.
        capture_request: The values to serialize.
    """
    options = request.options
    assigned_values = capture_request.assigned_values
    resolver.secrets.update_after_run(request.literals)
    resolver.secrets.infer_from_text(request.source)
    graphs = capture_request.input_graphs | capture_request.ignored_graphs
    resolver.secrets.infer_from_inputs(
        {name: graph.root for name, graph in graphs.items()},
        includes_fields=not capture_request.is_hit_only,  # Each call would search the namespace.
    )
    resolver.secrets.infer_from_variables(assigned_values)
    capture = Capture(capture_request, resolver.scopes.notebook, resolver.secrets)
    capture.state.effects = dependencies.effects.to_json()
    inputs = dependencies.inputs
    for package, version in get_package_versions(capture.module_names).items():
        package_key = InputKey(InputKind.PACKAGE, package)
        if not is_ignored(package_key, options.ignore):
            inputs[package_key] = version
    labeled_inputs = format_inputs(inputs)
    # If an input is unknown, no two runs are known to be equivalent, so the key must be unique.
    nonce = {"": token_hex()} if dependencies.uncacheable_reason else {}
    secret_reason = _check_assigned_secrets(request, resolver.secrets, assigned_values)
    reason = dependencies.uncacheable_reason or capture.uncacheable_reason or secret_reason
    manifest = Manifest(
        request.name,
        request.compute_key(labeled_inputs | nonce),
        code=request.source,
        version=options.version,
        uncacheable_reason=reason.message if reason else "",
        untracked_resources=dependencies.untracked_resources,
        inputs=labeled_inputs,
        ignored_inputs=format_keys(dependencies.ignored_inputs),
        stat_signatures=resolver.files.select_stat_signatures(inputs),
        skipped=[
            name
            for name in options.skip
            if name in assigned_values or name in dependencies.variable_graphs
        ],
    )
    return CapturedResult(manifest, capture, reason)


def _check_assigned_secrets(
    request: CacheRequest, secrets: SecretRegistry, assigned_names: Collection[str]
) -> Reason | None:
    """Return why a hit is impossible if the run created a secret in one of `assigned_names`."""
    names = [
        name for name in secrets.list_new_sources(list(request.literals)) if name in assigned_names
    ]
    if not names:
        return None
    message = f"{format_names(names)} counts as a secret, which is never stored"
    return Reason(ReasonCode.HOLDS_SECRET, message)


def capture_tracked_variables(
    request: CacheRequest,
    tracker: DependencyTracker,
    dependencies: Dependencies,
    extra: CaptureRequest,
) -> CapturedResult:
    """Call `capture_result` with all that top-level code has assigned, mutated and imported.

    Args:
        request: The code that ran.
        tracker: The tracker of the run.
        dependencies: What `tracker` has collected.
        extra: Values to save in addition to the variables, and variables to leave out.
    """
    pool = _get_constant_pool(tracker) if extra.include_tables else None
    leading_values = pool.get_leading_values() if pool else {}
    capture_request = replace(
        extra,
        assigned_values=leading_values | tracker.get_assigned_variables() | extra.assigned_values,
        input_graphs=dependencies.variable_graphs,
        ignored_graphs=dependencies.ignored_graphs,
        imported_variables=tracker.get_imported_variables(),
        skipped_variables=extra.skipped_variables | set(request.options.skip),
    )
    result = capture_result(request, tracker.resolver, dependencies, capture_request)
    if pool:
        pool.record_capture(capture_request, result.capture)
    result.manifest.input_values = _describe_inputs(dependencies, result.capture, tracker.resolver)
    result.capture.variables.sort(key=lambda variable: variable["name"] in request.loop_variables)
    state = result.capture.state
    state.required_modules += tracker.list_imported_modules()
    state.lazy_modules = tracker.list_declared_lazy_modules()
    state.resolved_lazy_imports = tracker.list_resolved_lazy_imports()
    return result


def _describe_inputs(
    dependencies: Dependencies, capture: Capture, resolver: InputResolver
) -> dict[str, str]:
    """Return the text of each input variable that is short, unchanged by the run and no secret."""
    values = {}
    for name, graph in islice(dependencies.variable_graphs.items(), _MAX_DESCRIBED_INPUTS):
        is_secret = graph.masked_secrets or any(
            is_credential_name(word) or _SECRET_ABBREVIATION_PATTERN.search(word)
            for word in re.findall(r"\w+", name)
        )
        if not is_secret and name not in capture.state.mutated_inputs:
            text = format_short_value(graph.root, resolver.secrets.hide_secrets)
            if text is not None and not has_random_word(" ".join(graph.list_strings())):
                values[name] = text
    return values


def _get_constant_pool(tracker: DependencyTracker) -> ConstantPool:
    """Return the pool that the snapshots of the run of `tracker` share."""
    if tracker not in _constant_pools:
        resolver = tracker.resolver
        _constant_pools[tracker] = ConstantPool(resolver.scopes.notebook, resolver.secrets)
    return _constant_pools[tracker]


def save_checkpoint(
    context: ExecutionContext,
    destination: Destination,
    manifest: Manifest,
    capture: Capture,
    secrets: SecretRegistry,
    *,
    outputs: Sequence[Output] = (),
    replaces: Sequence[Checkpoint] = (),
    link_source: Checkpoint | None = None,
    change_log: ChangeLog | None = None,
) -> Checkpoint:
    """Complete `manifest` from `capture`, and write both as a new checkpoint.

    Args:
        context: Shows the progress of a slow write.
        destination: Where to write.
        manifest: It is modified in place.
        capture: The serialized values.
        secrets: The secrets to remove from the manifest and the outputs.
        outputs: What the run displayed.
        replaces: Checkpoints to delete once the new one is durable.
        link_source: A checkpoint whose identical files may be hard-linked.
        change_log: The log of the run's snapshots, which decides whether this one is incremental.

    Raises:
        OSError: The write failed.
    """
    capture.state.process_id = PROCESS_ID
    manifest.state = capture.state.to_json()
    manifest.variables = capture.variables
    manifest.unsaved = capture.unsaved_messages
    manifest.packages = get_package_versions(capture.module_names)
    hide_secrets(manifest, capture.data, secrets, outputs)
    progress = context.create_progress_callback("saving")
    data = capture.data
    if change_log and change_log.should_use(
        data.files_size + _ARRAY_METADATA_BYTES * len(data.arrays)
    ):
        for filename in data.files.keys() & {VALUES_FILENAME, LINKED_FILENAME}:
            data.files[filename] = remove_frames(data.files[filename])
    else:
        change_log = None
    return write_checkpoint(
        destination, manifest, data, replaces, progress, link_source, change_log
    )


def hide_secrets(
    manifest: Manifest, data: CheckpointData, secrets: SecretRegistry, outputs: Sequence[Output]
) -> None:
    """Replace `secrets` in `manifest` with placeholders; add the redacted `outputs` to `data`."""
    # The other fields map names such as `api_key` to digests, which would look like secrets.
    secrets.infer_from_text(manifest.code)
    secrets.infer_from_json(outputs)
    stored_fields = manifest.to_json()
    hidden_fields = secrets.hide_in_json(stored_fields)
    if hidden_fields is not stored_fields:
        hidden_manifest = Manifest.from_json(hidden_fields)
        for field in fields(manifest):
            setattr(manifest, field.name, getattr(hidden_manifest, field.name))
    if outputs:
        redacted_outputs = secrets.hide_in_json(outputs, redact=True)
        data.files[OUTPUTS_FILENAME] = [json.dumps(redacted_outputs).encode()]


def save_values(
    context: ExecutionContext, name: str, values: dict[str, Any], kind: CheckpointKind
) -> SavedValues:
    """Save `values` as a new version of `name` that has no code and no inputs.

    Args:
        context: The store and the notebook.
        name: The name of the checkpoint.
        values: The values by variable name. One that cannot be saved does not block the others.
        kind: `VALUES`, or `BACKUP`, which is written even if it is empty.

    Raises:
        CheckpointError: The write failed, or `kind` is `VALUES` and no value could be saved.
    """
    secrets = SecretRegistry(context.scopes.notebook)
    # A known secret keeps its source, from which it is taken when the values are loaded.
    new_values = {
        variable_name: value
        for variable_name, value in values.items()
        if not (type(value) is str and value in secrets.sources)
    }
    secrets.add_variables(new_values, "")
    # No run was tracked, so the values may be derived from any variable.
    secrets.infer_from_variables(context.scopes.notebook.copy())
    secrets.infer_from_variables(values)
    secrets.infer_from_assignments()
    capture = Capture(CaptureRequest(values), context.scopes.notebook, secrets)
    unsaved = capture.unsaved_messages
    if kind is CheckpointKind.VALUES and values and values.keys() <= unsaved.keys():
        causes = format_unsaved_variables(unsaved)
        raise CheckpointError(f"Nothing was saved as {name!r}: {causes}.")
    manifest = Manifest(name, token_hex(16), kind)
    destination = CacheRequest(context, name).destination
    try:
        checkpoint = save_checkpoint(context, destination, manifest, capture, secrets)
    except OSError as error:
        cause = describe_save_error(error, context.store)
        raise CheckpointError(f"{name!r} was not saved: {cause}") from error
    return SavedValues(checkpoint.id, unsaved)


def describe_save_error(error: BaseException, store: Store) -> str:
    """Return the cause of `error`, which ended a save to `store`, and any remedy, as sentences."""
    if isinstance(error, OSError):
        cause = error.strerror or summarize_error(error)
        return f"{cause}. Free space in {store.root}, or set NBCHECKPOINT_DIR to another directory."
    if isinstance(error, KeyboardInterrupt):
        return "it was interrupted."
    return f"{summarize_error(error)}."


def format_unsaved_variables(unsaved: Mapping[str, str]) -> str:
    """Return a list of the variable names in `unsaved`, each followed by its cause."""
    items = (f"`{name}` ({cause})" for name, cause in unsaved.items())
    return format_list(items, _MAX_LISTED_UNSAVED_VARIABLES)


def describe_unmatched_options(request: CacheRequest, manifest: Manifest) -> str:
    """Return a sentence for each `--ignore` and `--skip` of `request` that matched nothing."""
    options = request.options
    sentences = []
    for name in options.ignore:
        if not any(is_ignored(key, (name,)) for key in parse_keys(manifest.ignored_inputs)):
            input_names = [key.name for key in parse_keys(manifest.inputs)]
            suggestion = format_suggestion(name, input_names)
            sentences.append(f"--ignore {name} matched nothing.{suggestion}")
    for name in options.skip:
        if name not in manifest.skipped:
            suggestion = format_suggestion(name, request.context.scopes.list_names(NOTEBOOK_SCOPE))
            sentences.append(f"--skip {name} matched nothing.{suggestion}")
    return " ".join(sentences)
