"""Loading a stored result: verified and unpickled in full before any variable changes."""

import os
import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from nbcheckpoint.cache.context import CacheRequest, ExecutionContext
from nbcheckpoint.cache.validation import can_link_inputs, check_requirement, get_variable_digest
from nbcheckpoint.errors import (
    CheckpointError,
    DamagedError,
    MissingKeyError,
    MissingSecretError,
    NewerFormatError,
    UntrustedError,
    summarize_error,
)
from nbcheckpoint.interrupts import defer_interrupts
from nbcheckpoint.serialization.cached_results import bind_live_results
from nbcheckpoint.serialization.loader import LoadedState
from nbcheckpoint.serialization.pickler import is_definition
from nbcheckpoint.serialization.rebuild import describe_missing_code
from nbcheckpoint.serialization.saved_state import RESULT_NAME, SavedState
from nbcheckpoint.serialization.scopes import (
    UNBOUND,
    Namespace,
    Scopes,
    is_internal_name,
    split_variable_name,
)
from nbcheckpoint.serialization.secrets import has_placeholder, map_strings
from nbcheckpoint.storage.checkpoint import OUTPUTS_FILENAME, Checkpoint, StoredResult
from nbcheckpoint.storage.manifest import CheckpointKind, CheckpointStatus, Manifest
from nbcheckpoint.storage.store import NO_NOTEBOOK
from nbcheckpoint.tracking.cookies import apply_cookie_changes
from nbcheckpoint.tracking.inputs import InputKey, InputKind, StepVersionInput, parse_keys
from nbcheckpoint.tracking.library_settings import SETTING_GROUPS
from nbcheckpoint.tracking.library_values import check_owners
from nbcheckpoint.tracking.outputs import Output, discard_output
from nbcheckpoint.tracking.packages import PYTHON, get_package_version
from nbcheckpoint.tracking.process import (
    ProcessEffects,
    SysPathChange,
    apply_effects,
    apply_effects_temporarily,
    apply_library_effects,
    make_process_rollback,
)
from nbcheckpoint.tracking.random_state import make_random_rollback
from nbcheckpoint.tracking.resolver import InputResolver
from nbcheckpoint.tracking.setting_tracker import (
    FailureReporter,
    read_settings,
    restore_settings,
    warn_about_failure,
)
from nbcheckpoint.tracking.value_encoding import check_decodable
lazy from nbcheckpoint.tracking.handles import bind_handle_changes

# The label of the libraries' settings among restorable names.
SETTINGS_LABEL = "<settings>"

# Returns the live function, class or module of a name, or `UNBOUND` to use the stored one.
type DefinitionGetter = Callable[[str], Any]
# Replaces the placeholders in a string with the live secrets.
type _SecretRevealer = Callable[[str], str]


@dataclass
class CacheHit[Result: StoredResult = StoredResult]:
    """A result that is loaded and verified, and takes effect when `apply` is called."""

    request: CacheRequest
    stored_result: Result
    loaded_state: LoadedState
    effects: ProcessEffects
    outputs: list[Output]
    scopes: Scopes
    handle_changes: Sequence[Callable[[], Any]] = ()
    is_applied: bool = False

    @property
    def result_value(self) -> Any:
        """The value of the cell's last expression or of the call, or `UNBOUND`."""
        return self.loaded_state.values.get(RESULT_NAME, UNBOUND)

    def apply(self) -> None:
        """Change the variables and the process as the run did. The caller replays `outputs`.

        Library state that cannot be restored causes a warning.
        """
        with defer_interrupts():
            apply_effects(self.effects)
            self._apply_values(warn_about_failure)
            self._change_handles()

    def apply_or_roll_back(self) -> str:
        """Do what `apply` does, but undo it if some library state cannot be restored.

        Returns:
            The first such failure, after which the code must run, or an empty string.

        Raises:
            CheckpointError: The failure followed a patch of an input, which cannot be undone.
        """
        failures: list[str] = []
        loaded_state = self.loaded_state
        names = [*loaded_state.values, *loaded_state.state.unbound_variables]
        with defer_interrupts(), ExitStack() as rollback:
            rollback.callback(make_random_rollback())
            rollback.callback(
                restore_settings, read_settings(self.effects.settings.keys() & SETTING_GROUPS)
            )
            rollback.callback(make_process_rollback(self.effects))
            for name in (*names, *self._list_omitted_variables()):
                rollback.callback(self.scopes.set_value, name, self.scopes.get_value(name))
            apply_effects(self.effects, failures.append)
            if failures:
                return failures[0]
            rollback.callback(self._apply_values(failures.append))
            if failures and not loaded_state.patches:
                return failures[0]
            rollback.pop_all()
            self._change_handles()
        if failures:
            raise CheckpointError(
                f"{self.request.name} restored its variables, but {failures[0]}. It did not run, "
                "because its inputs were already changed in place. Set that state by hand, or "
                "create the inputs again and force it to run."
            )
        return ""

    def _apply_values(self, report_failure: FailureReporter) -> Callable[[], None]:
        """Apply what `apply_effects` does not, and return the result of `apply_library_effects`."""
        self.is_applied = True
        self.loaded_state.apply_to_scopes(self._list_omitted_variables())
        namespace = self.request.context.scopes.notebook
        return apply_library_effects(self.effects, namespace, report_failure)

    def _change_handles(self) -> None:
        """Repeat what the run did to the clients, pools and progress bars among its inputs."""
        apply_cookie_changes(self.effects.cookies, self.scopes)
        for repeat_change in self.handle_changes:
            with discard_output():  # The run's outputs include those of a progress bar.
                repeat_change()

    def _list_omitted_variables(self) -> list[str]:
        """Return the variables that the run wrote, and that are skipped or were not saved."""
        state = self.loaded_state.state
        written_variables = {
            *state.assigned_variables,
            *state.mutated_inputs,
            *state.imported_variables,
            *self.stored_result.manifest.skipped,
        }
        skipped_variables = written_variables.intersection(self.request.options.skip)
        lost_variables = set(state.lost_variables).difference(self.loaded_state.values)
        return [*lost_variables, *skipped_variables]


class CheckpointLoader:
    """The loader of stored results, in place of a run (`load_hit`) or on request (`load_state`).

    Args:
        context: The store and the notebook, and the status line for progress.
        allow_version_mismatch: Let `load_state` load objects that another version of their package
            saved. For a hit, those versions are inputs.

    Attributes:
        restored_variables: The variables that the caller has bound from this loader's results.
            They need no backup, and do not count as live definitions.
    """

    def __init__(self, context: ExecutionContext, *, allow_version_mismatch: bool = False) -> None:
        self.restored_variables: set[str] = set()
        self._context = context
        self._allow_version_mismatch = allow_version_mismatch

    def load_hit[Result: StoredResult](
        self,
        request: CacheRequest,
        result: Result,
        resolver: InputResolver,
        *,
        is_linked: bool = True,
    ) -> CacheHit[Result]:
        """Load `result` with all its effects and outputs.

        Args:
            request: The code that `result` replaces.
            result: A result whose inputs the caller has validated.
            resolver: The current inputs, and the scopes that the values are for.
            is_linked: Whether the values refer to the live inputs. If False, the inputs may
                differ, and the values hold copies.

        Raises:
            RequirementFailed: The values do not satisfy `--require`.
            DamagedError: The result is corrupt.
            Exception: Whatever unpickling raises.
        """
        manifest = result.authenticate()
        state = SavedState.from_json(manifest.state)
        reveal_secrets = partial(_reveal_run_secrets, request, manifest, resolver)
        get_definition = partial(_get_input_definition, manifest, state, resolver, is_linked)
        effects = ProcessEffects.from_json(_reveal_in_json(state.effects, reveal_secrets))
        open_state = partial(
            self._open_state, result, resolver, effects, reveal_secrets, get_definition
        )

        with open_state() as loaded_state:
            loaded_state.load_values(resolver.get_graph if is_linked else None)
            if not is_linked:
                loaded_state.load_changed_definitions()
            _check_library_values(effects, resolver.scopes.notebook, loaded_state)
        bind_live_results(loaded_state.values, loaded_state.patches)
        if missing_code := loaded_state.definitions.list_missing_code():
            message = f"{request.name}: {describe_missing_code(missing_code)}"
            warnings.warn_explicit(message, UserWarning, "nbcheckpoint", 0)

        if request.options.require:
            final_state = loaded_state
            if loaded_state.patches:  # Until `apply`, only copies have the mutated inputs' values.
                with open_state() as final_state:
                    final_state.load_values(None)
            variables = resolver.scopes.notebook | final_state.values
            check_requirement(request.options.require, variables)

        outputs = result.read_json(OUTPUTS_FILENAME, [])
        with suppress(MissingSecretError):  # The outputs show a placeholder instead.
            outputs = _reveal_in_json(outputs, reveal_secrets)
        changes = []
        if effects.handles and is_linked:
            changes = bind_handle_changes(effects.handles, resolver.get_graph)
        return CacheHit(request, result, loaded_state, effects, outputs, resolver.scopes, changes)

    def load_state(
        self,
        checkpoint: Checkpoint,
        resolver: InputResolver,
        *,
        may_link: bool = False,
        may_omit_values: bool = True,
        get_definition: DefinitionGetter | None = None,
    ) -> LoadedState:
        """Load the values of `checkpoint`, whatever the current inputs are.

        Args:
            checkpoint: A checkpoint in the local store.
            resolver: The current inputs, and the scopes that the values are for.
            may_link: Let the values refer to the live inputs if those are unchanged.
            may_omit_values: If another Python version saved `checkpoint`, omit each value that
                fails to load, and list it in `failure_messages` of the result.
            get_definition: By default, definitions come from the scopes of `resolver`.

        Raises:
            CheckpointError: Any failure, with its cause and remedy.
        """
        with explain_load_errors(checkpoint):
            state = SavedState.from_json(checkpoint.authenticate().state)
            effects = self.select_effects(state, resolver)
            get_definition = get_definition or partial(self._get_live_definition, state, resolver)
            reveal_secrets = partial(_reveal_or_keep_mask, checkpoint.manifest, resolver)
            with self._open_state(
                checkpoint, resolver, effects, reveal_secrets, get_definition
            ) as loaded_state:
                if not self._allow_version_mismatch:
                    _check_package_versions(checkpoint.manifest)
                is_linked = may_link and can_link_inputs(checkpoint, resolver)
                if may_omit_values and is_from_other_python(checkpoint.manifest):
                    loaded_state.tolerates_failures = True
                loaded_state.load_values(resolver.get_graph if is_linked else None)
                variable_names = (
                    name for name in loaded_state.values if not is_internal_name(name)
                )
                for scope in {split_variable_name(name)[0] for name in variable_names}:
                    import_module(scope)
            return loaded_state

    def select_effects(
        self, state: SavedState, resolver: InputResolver, superseded: Collection[str] = ()
    ) -> ProcessEffects:
        """Return the effects in `state` that a restore can and should still apply.

        Args:
            state: The saved state. Its module roots are added to `sys.path`.
            resolver: Provides the secrets. An environment variable with a missing one is omitted.
            superseded: Labels from `make_random_state_label` and `make_environment_label` to omit.
        """
        saved_effects = ProcessEffects.from_json(state.effects)
        environment = {}
        for name, value in saved_effects.environment.items():
            if make_environment_label(name) not in superseded:
                with suppress(MissingSecretError):
                    environment[name] = _reveal_in_json(value, resolver.secrets.reveal_secrets)
        if SETTINGS_LABEL in superseded:
            saved_effects = replace(saved_effects, settings={}, statements=[], library_values={})
        library_values = {}
        for label, entry in saved_effects.library_values.items():
            with suppress(MissingSecretError):
                library_values[label] = _reveal_in_json(entry, resolver.secrets.reveal_secrets)
        statements = []
        for statement in saved_effects.statements:
            with suppress(MissingSecretError):
                statements.append(_reveal_in_json(statement, resolver.secrets.reveal_secrets))
        return ProcessEffects(
            environment=environment,
            working_directory=self._select_working_directory(saved_effects.working_directory),
            sys_path=_select_sys_path_change(saved_effects.sys_path, state.module_roots),
            random_states={
                name: random_state
                for name, random_state in saved_effects.random_states.items()
                if make_random_state_label(name) not in superseded
            },
            reloaded_modules=saved_effects.reloaded_modules,
            settings=saved_effects.settings,
            statements=statements,
            library_values=library_values,
        )

    @contextmanager
    def _open_state(
        self,
        result: StoredResult,
        resolver: InputResolver,
        effects: ProcessEffects,
        reveal_secrets: _SecretRevealer,
        get_definition: DefinitionGetter,
    ) -> Iterator[LoadedState]:
        """Yield the state of `result` to load, while `effects` let imports work as in its run."""
        progress = self._context.create_progress_callback("restoring")
        loaded_state = LoadedState(
            result, resolver.scopes, reveal_secrets, get_definition, progress
        )
        with apply_effects_temporarily(effects):
            yield loaded_state

    def _get_live_definition(self, state: SavedState, resolver: InputResolver, name: str) -> Any:
        """Return the definition `name`, unless `state` replaces one that was only restored."""
        value = resolver.scopes.get_value(name)
        is_redefined = name in self.restored_variables and name in state.assigned_variables
        return value if is_definition(value) and not is_redefined else UNBOUND

    def _select_working_directory(self, directory: str | None) -> str | None:
        """Return `directory` if it exists and the process is still in the notebook's directory."""
        context = self._context
        notebook_directory = context.store.get_notebook_path(context.notebook).parent
        if context.notebook != NO_NOTEBOOK and Path.cwd().resolve() != notebook_directory:
            return None
        return directory if directory is not None and os.path.isdir(directory) else None


def _check_library_values(
    effects: ProcessEffects, namespace: Namespace, loaded_state: LoadedState
) -> None:
    """Raise an exception if a hit could not assign the library values among `effects`."""
    # Repeating a statement may create what the values of its package need.
    repeated_packages = {statement["package"] for statement in effects.statements}
    entries = {
        label: entry
        for label, entry in effects.library_values.items()
        if entry["module"].partition(".")[0] not in repeated_packages
    }
    check_owners(entries)
    for entry in entries.values():
        check_decodable(entry["value"], namespace | loaded_state.values)


def _reveal_run_secrets(
    request: CacheRequest, manifest: Manifest, resolver: InputResolver, text: str
) -> str:
    """Reveal the secrets in `text`, searching the code's literals and then the input variables."""
    try:
        return resolver.secrets.reveal_secrets(text, request.literals)
    except MissingSecretError:
        graphs = map(resolver.get_graph, manifest.variables_read)
        input_strings = [string for graph in graphs for string in graph.list_strings()]
        return resolver.secrets.reveal_secrets(text, input_strings)


def _reveal_or_keep_mask(manifest: Manifest, resolver: InputResolver, text: str) -> str:
    """Reveal the secrets in `text`. If its key is missing, warn, so that the other values load."""
    try:
        return resolver.secrets.reveal_secrets(text)
    except MissingKeyError as error:
        message = (
            f"{manifest.name}: {error}, so that secret stays masked. To decrypt it, set "
            "NBCHECKPOINT_SECRET to the signing secret that it was saved with."
        )
        warnings.warn_explicit(message, UserWarning, "nbcheckpoint", 0)
        return text


def _reveal_in_json(data: Any, reveal_secrets: _SecretRevealer) -> Any:
    return map_strings(data, lambda text: reveal_secrets(text) if has_placeholder(text) else text)


def _get_input_definition(
    manifest: Manifest, state: SavedState, resolver: InputResolver, is_linked: bool, name: str
) -> Any:
    """Return the live definition `name` that the run used, or `UNBOUND` if the run defined it."""
    if name in state.assigned_variables:
        return UNBOUND
    record = state.definitions.get(name)
    if is_linked and record and record.location:
        variable_name, node_index = record.location
        stored_digest = get_variable_digest(manifest, variable_name)
        # After `adopt` or a migration, the input may have other nodes than in the run.
        if stored_digest is None or stored_digest == resolver.compute_variable_digest(
            variable_name
        ):
            return resolver.get_graph(variable_name).nodes[node_index]
    return resolver.scopes.get_value(name)


def _select_sys_path_change(change: SysPathChange | None, module_roots: list[str]) -> SysPathChange:
    """Return `change` with `module_roots` appended, without entries that `sys.path` has."""
    change = change or SysPathChange()
    present_paths = {os.path.abspath(entry) for entry in sys.path}

    def select_absent(entries: list[str]) -> list[str]:
        return [entry for entry in entries if os.path.abspath(entry) not in present_paths]

    return SysPathChange(
        before=select_absent(change.before),
        after=select_absent([*change.after, *module_roots]),
        removed=change.removed,
    )


def is_from_other_python(manifest: Manifest) -> bool:
    """Return whether a Python version other than the running one saved `manifest`."""
    python_version = get_package_version(PYTHON)
    return manifest.packages.get(PYTHON, python_version) != python_version


def _check_package_versions(manifest: Manifest) -> None:
    """Raise `CheckpointError` if a package in `manifest` is installed in another version."""
    for package, stored_version in manifest.packages.items():
        if package == PYTHON:  # Functions and classes are recompiled from source.
            continue
        with suppress(ImportError):
            import_module(package)
        installed_version = get_package_version(package)
        if installed_version != stored_version:
            raise CheckpointError(
                f"it holds objects from {package} {stored_version}, and here {package} is "
                f"{installed_version}, so they may not work as they did. Run its cell, or add "
                "--allow-version-mismatch."
            )


@contextmanager
def explain_load_errors(checkpoint: Checkpoint) -> Iterator[None]:
    """Turn any failure of the block, which reads `checkpoint`, into an error with a remedy.

    Corruption is recorded on the checkpoint.

    Raises:
        CheckpointError: The block failed, or the checkpoint is a step, or is invalidated and
            not pinned.
    """
    if checkpoint.kind is CheckpointKind.STEP:
        raise CheckpointError("it is a step, and has no variables. Call it for a result.")
    if checkpoint.status is CheckpointStatus.INVALIDATED and not checkpoint.is_pinned:
        raise CheckpointError("it was invalidated. `invalidate --undo` reverts that.")
    try:
        yield
    except DamagedError as error:
        checkpoint.record_corruption(error)
        raise DamagedError(f"it is damaged ({error}). Run its cell to save it again.") from error
    except UntrustedError as error:
        remedy = "If you trust them, run `%checkpoints trust`."
        raise UntrustedError(f"{error}, and loading it could run their code. {remedy}") from None
    except NewerFormatError as error:
        raise NewerFormatError(f"{error}. Upgrade nbcheckpoint.") from None
    except MissingSecretError as error:
        raise MissingSecretError(f"{error}. Set it, and try again.") from None
    except CheckpointError:
        raise
    except Exception as error:
        raise CheckpointError(f"{summarize_error(error)}. Run its cell instead.") from error


def record_use(context: ExecutionContext, checkpoint: Checkpoint) -> None:
    """Record a hit on `checkpoint` in the journal of the notebook of `context`.

    The step versions that its run used are recorded too, so that they move with this notebook, and
    another notebook cannot invalidate or clean them for it.
    """
    with suppress(OSError):  # A read-only store still provides hits.
        for key in parse_keys(checkpoint.summary.inputs):
            if key.kind is InputKind.STEP_VERSION:
                series, version_id, _ = StepVersionInput.from_key(key)
                context.store.record_use(context.notebook, series, version_id)
        context.store.record_use(
            context.notebook, checkpoint.series, checkpoint.id, context.cell_id
        )


def make_random_state_label(generator_name: str) -> str:
    """Return the name under which a restore lists the state of the generator `generator_name`."""
    return InputKey(InputKind.RANDOM_STATE, generator_name).label


def make_environment_label(name: str) -> str:
    """Return the name under which a restore lists the environment variable `name`."""
    return f"${name}"
