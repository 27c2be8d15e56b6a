"""An attempt to resume from one checkpoint, which can be rolled back until it has succeeded."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from nbcheckpoint.cache.context import CacheRequest
from nbcheckpoint.cache.load import CacheHit, CheckpointLoader
from nbcheckpoint.cache.occurrences import get_occurrence_registry, restart_numbering
from nbcheckpoint.cache.validation import can_link_inputs
from nbcheckpoint.errors import UnsupportedObjectError
from nbcheckpoint.formatting import format_list
from nbcheckpoint.instrumentation.resume_tree import ResumePath, build_empty_path
from nbcheckpoint.instrumentation.safepoints import Safepoint, get_loop_accumulators
from nbcheckpoint.interrupts import defer_interrupts
from nbcheckpoint.resume.appends import exclude_shared_files
from nbcheckpoint.resume.call_stack import CallStack
from nbcheckpoint.resume.callees import Callee, find_instrumented_form
from nbcheckpoint.resume.candidates import ResumeCandidate
from nbcheckpoint.resume.frame import RunningFrame
from nbcheckpoint.resume.frame_resumer import FrameResumer
from nbcheckpoint.resume.later_files import NewFiles, list_unlogged_changes
from nbcheckpoint.resume.loops import ResumeAborted
from nbcheckpoint.resume.saved_iterators import SAVED_ITERATORS_NAME, restart_workers
from nbcheckpoint.resume.state import (
    LIBRARY_STATE_NAME,
    ResumeState,
    get_accumulator_name,
    make_accumulator_value_name,
)
from nbcheckpoint.resume.unbound_variables import (
    UNBOUND_TOPIC,
    describe_unbound_variables,
    list_unbound_variables,
)
from nbcheckpoint.serialization.adapter import Patch, apply_patches
from nbcheckpoint.serialization.mutations import Mutation
from nbcheckpoint.serialization.saved_state import SavedState
from nbcheckpoint.serialization.scopes import UNBOUND, is_internal_name
from nbcheckpoint.storage.checkpoint import Checkpoint
from nbcheckpoint.tracking.call_tracker import get_call_chain
from nbcheckpoint.tracking.files.rollback import (
    ABSENT_SIZE,
    TruncationPlan,
    plan_truncation,
    prevent_truncation,
    truncate_with_backup,
)
from nbcheckpoint.tracking.inputs import (
    UNDEFINED_DIGEST,
    InputKind,
    Inputs,
    make_variable_key,
    parse_inputs,
    parse_keys,
    select_names,
)
from nbcheckpoint.tracking.outputs import Output
from nbcheckpoint.tracking.process import make_process_rollback
from nbcheckpoint.tracking.random_state import make_random_rollback, set_random_states
from nbcheckpoint.tracking.setting_tracker import (
    SettingStates,
    apply_setting_changes,
    read_settings,
    restore_settings,
)
from nbcheckpoint.tracking.tracker import DependencyTracker
lazy from nbcheckpoint.resume.memory_maps import list_mapped_paths
lazy from nbcheckpoint.resume.rewrites import RewrittenFiles

_UNVERIFIED_ITEMS_WARNING = (
    "an older nbcheckpoint saved it, so its finished items could only be counted, not compared"
)
_IDENTITY_WARNING = "its code calls `id`, and the ids from before the snapshot match no object now"


class ResumeAttempt:
    """The resumption of `stack` from `candidate`.

    The calls are, in order: `plan_path` before the code is compiled; `apply_checkpoint` before the
    path starts; `resume_callee` for each pending call; then `commit` when the innermost frame
    reaches its safepoint, or `roll_back` if a path fails.

    Args:
        request: The name, code and options of the run.
        candidate: The checkpoint to resume from.
        state: The checkpoint's resume state.
        stack: A stack whose only frame has not started.
        tracker: A tracker that has not started, with the resolver of `candidate`.

    Attributes:
        manifest: The checkpoint's authenticated manifest.
        safepoint: Where the outermost frame resumes; None if a finished result is only restored.
        resumers: The resumer of each frame that has been reached, outermost first.
        removed_byte_counts: By path, the logged bytes that `commit` truncates.
        new_files: What the checkpoint's run created after it, if that run was unfinished.
        cancelling_errors: The exceptions that make the path cancel the attempt.
        bypassing_errors: The exceptions that the user's `except` and `finally` must not handle.
            Both tuples become empty when the attempt is committed.

    Raises:
        CheckpointError: The checkpoint is corrupt or untrusted.
    """

    _hit: CacheHit[Checkpoint]
    _snapshot_settings: SettingStates

    def __init__(
        self,
        request: CacheRequest,
        candidate: ResumeCandidate,
        state: ResumeState,
        stack: CallStack,
        tracker: DependencyTracker,
    ) -> None:
        self.candidate = candidate
        self.state = state
        self.manifest = candidate.checkpoint.authenticate()
        self.safepoint: Safepoint | None = None
        self.resumers: list[FrameResumer] = []
        self.cancelling_errors: tuple[type[BaseException], ...] = (ResumeAborted, Exception)
        self.bypassing_errors: tuple[type[BaseException], ...] = (BaseException,)
        self.removed_byte_counts: dict[str, int] = {}
        self.new_files: NewFiles | None = None
        self._request = request
        self._checkpoint = candidate.checkpoint
        self._resolver = candidate.resolver
        self._scopes = request.context.scopes
        self._stack = stack
        self._frame = stack.root
        self._tracker = tracker
        self._saved_state = SavedState.from_json(self.manifest.state)
        self._is_linked = not candidate.is_adopted or can_link_inputs(
            self._checkpoint, self._resolver
        )
        self._saved_values: dict[str, Any] = {}
        self._truncation = TruncationPlan({}, [])
        self._rollback_actions = ExitStack()
        self._truncation_guard = ExitStack()

    @property
    def outputs(self) -> list[Output]:
        """The outputs of the checkpoint's run, up to the position at which it resumes."""
        return self._hit.outputs[: self.state.loop_end_output_count]

    @property
    def result_value(self) -> Any:
        """The value of the last expression if a finished result is restored, or `UNBOUND`."""
        return UNBOUND if self.safepoint else self._hit.result_value

    def plan_path(self) -> ResumePath:
        """Return the statements to run in place of the frame's code.

        Raises:
            UnsupportedObjectError: The code cannot be resumed from the checkpoint.
        """
        code = self._frame.code
        if not self.state.frames:
            self._frame.mark_passed(range(len(code.safepoints)))
            return build_empty_path(code)
        resumer = self._add_resumer(self._frame)
        self.safepoint = resumer.safepoint
        # If the inputs are not linked, values that refer to them are lost too.
        lost_variables = {
            name: reason
            for name, reason in self.manifest.unsaved.items()
            if not self._is_linked or name in self._saved_state.lost_variables
        }
        path = resumer.plan_path(self.manifest.skipped, lost_variables, self._saved_variables)
        unbound_names = list_unbound_variables(
            self._frame,
            self.safepoint,
            self.state,
            self._saved_state.lost_variables,
            resumer.reexecuted,
        )
        if names := [name for name in unbound_names if name not in self._request.options.skip]:
            raise UnsupportedObjectError(describe_unbound_variables(names))
        return path

    def resume_callee(self, caller: RunningFrame, callee: Callee | None) -> Callee | None:
        """Return the call that continues the pending call of `caller`, which resolves to `callee`.

        Returns:
            None if the snapshot was taken in a library's loop, whose hook continues it.

        Raises:
            UnsupportedObjectError: The function cannot be resumed from the checkpoint.
        """
        if caller.depth + 1 == len(self.state.frames):
            if LIBRARY_STATE_NAME not in self._saved_values:
                raise UnsupportedObjectError(f"{self.state.library_loop} refers to an input")
            assert caller.pending_call
            caller.pending_call.library_name = self.state.library_loop
            caller.pending_call.library_state = self._saved_values[LIBRARY_STATE_NAME]
            return None
        function = callee and find_instrumented_form(callee.function, self._stack.scopes)
        if not callee or not function:
            name = self.state.frames[caller.depth + 1].function_name
            raise UnsupportedObjectError(f"the source of `{name}` is no longer available")
        resumer = self._add_resumer(self._stack.create_frame(function, caller))
        resumer.set_values(self._saved_values, can_compare_items=self._can_compare_items)
        resumer.frame.record_outer_settings(resumer.safepoint)
        return resumer.prepare_call(self._stack, callee, self._saved_state.assigned_variables)

    def list_overwritten_inputs(self) -> list[str]:
        """Return the existing input variables that the checkpoint's values replace."""
        saved_variables = self._saved_variables
        return [
            name
            for name in self.manifest.variables_read
            if name in saved_variables and self._scopes.get_value(name) is not UNBOUND
        ]

    def apply_checkpoint(self) -> None:
        """Load the checkpoint, and put the variables and the process into its state."""
        self._load_checkpoint()
        self._truncation = self._roll_back_files()
        incomplete_run = self.candidate.incomplete_run
        graphs = incomplete_run.get_substituted_graphs(self._resolver) if incomplete_run else {}
        mutations = {name: graph.find_mutations() for name, graph in graphs.items()}
        undo_patches = self._make_undo_patches(mutations)
        self._prepare_rollback(mutations)
        with defer_interrupts():
            if incomplete_run:
                apply_patches(undo_patches)
                incomplete_run.restore_initial_bindings(self._resolver)
                self._hit.effects.sys_path = None  # The run has already changed it here.
            self._restore_tracker()
            self._hit.apply()
            passed_statements = (point.next_statement for point in self._frame.passed_safepoints)
            self._tracker.statements.restore_statements(
                filter(None, passed_statements), self._hit.effects.statements
            )
            self._apply_outer_settings()
            self._tracker.record_restored_imports(self._saved_state.lazy_modules)
            set_random_states(self.state.random_states)
            for value_name, value in self._saved_values.items():
                if accumulator_name := get_accumulator_name(value_name):
                    self._scopes.notebook[accumulator_name] = value
        self._truncation_guard.enter_context(
            prevent_truncation(self._scopes.notebook, self.state.writable_paths, self._is_replaying)
        )
        for resumer in self.resumers:
            resumer.begin_path()

    def commit(self) -> None:
        """Finish the attempt, and truncate the files that its run appended to after the snapshot.

        Raises:
            ResumeAborted: A recreated variable differs. The attempt can then be rolled back.
        """
        self._truncation_guard.close()
        if self.candidate.needs_more_items and not self.resumers[-1].may_have_more_items():
            raise ResumeAborted("its loop has no more items")
        try:
            for resumer in self.resumers:
                resumer.reconcile_variables()
                resumer.restore_resources()
            restart_workers(self._saved_values)
        except UnsupportedObjectError as error:
            raise ResumeAborted(str(error)) from None
        set_random_states(self.state.random_states)
        restore_settings(self._snapshot_settings)
        # This comes last, since the replay of a loop may have appended to the files again.
        for path, size in self._truncation.sizes.items():
            backup_directory = self._request.context.store.ensure_user_directory("tails")
            truncate_with_backup(
                self._resolver.files.get_absolute_path(path), size, backup_directory
            )
        for path in self.state.file_prefixes:
            self._tracker.record_append(path)
        get_occurrence_registry().claim_labels(self.state.occurrences)
        self._rollback_actions.pop_all()
        for resumer in self.resumers:
            resumer.release()
        self.cancelling_errors = ()
        self.bypassing_errors = ()

    def roll_back(self) -> None:
        """Stop tracking, and undo `apply_checkpoint`."""
        self._truncation_guard.close()
        self._tracker.stop()
        self._rollback_actions.close()
        if not get_call_chain():  # A step must keep the numbering of its caller.
            restart_numbering()  # Replaying a loop may have called steps.

    def get_warnings(self) -> dict[str, str]:
        """Return, by topic, the limitations of the committed attempt."""
        warnings = {}
        lines = [
            f"{line} of `{resumer.frame.function.name}`" if resumer.frame.function else str(line)
            for resumer in self.resumers
            for line in resumer.edits.skipped_lines
        ]
        if lines:
            warnings["edits"] = f"adopting did not run the edited line {format_list(lines)}"
        namespace = self._request.context.scopes.notebook
        lost_variables = self._saved_state.list_missing_variables(self._request.options.skip)
        lost_names = filter(str.isidentifier, lost_variables)
        if names := [f"`{name}`" for name in lost_names if name not in namespace]:
            warnings[UNBOUND_TOPIC] = (
                f"resuming unbound {format_list(names)}, which could not be saved"
            )
        if paths := self._truncation.skipped_paths:
            warnings["files"] = (
                f"{format_list(paths)} could not be rolled back, and may get some output twice"
            )
        if any(resumer.loop_resumer.has_unverified_items for resumer in self.resumers):
            warnings["items"] = _UNVERIFIED_ITEMS_WARNING
        if (
            self.safepoint
            and self.manifest.inputs.get(make_variable_key("id").label) == UNDEFINED_DIGEST
        ):
            warnings["identity"] = _IDENTITY_WARNING
        return warnings

    @property
    def _saved_variables(self) -> set[str]:
        """The variables that the checkpoint assigns or mutates."""
        return {*self._saved_state.assigned_variables, *self._saved_state.mutated_inputs}

    @property
    def _rebound_variables(self) -> set[str]:
        """The variables that resuming binds or unbinds, as opposed to mutating them."""
        names = {
            *self._saved_state.assigned_variables,
            *self._saved_state.unbound_variables,
            *self._saved_state.imported_variables,
            *self.state.resources,
        }
        for resumer in self.resumers[:1]:
            names.update(*(edit.upcoming.definite_assignments for edit in resumer.edits.to_execute))
        return {name for name in names if not is_internal_name(name)}

    @property
    def _can_compare_items(self) -> bool:
        """Whether the stored digests of items are comparable with current ones."""
        return not (self.candidate.is_adopted and self._checkpoint.has_older_fingerprints)

    def _add_resumer(self, frame: RunningFrame) -> FrameResumer:
        resumer = FrameResumer(frame, self.state, self, is_adopted=self.candidate.is_adopted)
        self.resumers.append(resumer)
        return resumer

    def _is_replaying(self) -> bool:
        """Return whether a loop is skipping its finished items, or a library is continuing."""
        call = self._stack.frames[-1].pending_call
        return bool(call and call.library_name) or any(
            resumer.loop_resumer.is_replaying for resumer in self.resumers
        )

    def _load_checkpoint(self) -> None:
        """Load the checkpoint's values without applying them."""
        self._hit = CheckpointLoader(self._request.context).load_hit(
            self._request, self._checkpoint, self._resolver, is_linked=self._is_linked
        )
        values = self._saved_values = self._hit.loaded_state.values
        sites = self.safepoint.enclosing_loops if self.safepoint else []
        if sites and not self.manifest.is_unfinished:
            # The result of a finished comprehension is the start of its accumulator.
            for accumulator, target in get_loop_accumulators(sites[0].statement).items():
                result = values[target]
                value_name = make_accumulator_value_name(accumulator)
                values[value_name] = list(result) if type(result) is set else result
        for resumer in self.resumers:
            resumer.set_values(values, can_compare_items=self._can_compare_items)

    def _roll_back_files(self) -> TruncationPlan:
        """Restore the files rewritten after the snapshot; return how to undo the other writes."""
        if not self.manifest.is_unfinished:
            return TruncationPlan({}, [])
        run_files = self._checkpoint.run_files
        digests, inputs = self._resolver.files, parse_inputs(self.manifest.inputs)
        later_writes = self.state.read_later_writes(run_files)
        end_time = run_files.read_state().last_alive_at
        open_paths = list(map(self._tracker.normalize_path, self.state.writable_paths))
        logged_paths = {*self.state.file_prefixes, *(entry.path for entry in later_writes)}
        if any(entry.was_inspected for entry in later_writes):
            # The path may open these files again, so they cannot wait for `commit`.
            restored_paths = RewrittenFiles(run_files, self._resolver).restore_files(
                self.state, list_mapped_paths(self._checkpoint), self._rollback_actions
            )
            later_writes = [entry for entry in later_writes if entry.path not in restored_paths]
        plan = plan_truncation(
            digests, self.state.file_prefixes, later_writes, end_time, open_paths
        )
        plan.skipped_paths.extend(list_unlogged_changes(digests, inputs, logged_paths))
        new_paths = [entry.path for entry in later_writes if entry.size_before == ABSENT_SIZE]
        self.new_files = NewFiles(digests, inputs, new_paths, self.manifest.created_at, end_time)
        byte_counts = self.state.count_later_bytes(run_files)
        exclude_shared_files(plan, self._resolver.files, byte_counts)
        if plan.skipped_paths:  # A mapped file has a rollback, and a warning, of its own.
            mapped_paths = list_mapped_paths(self._checkpoint)
            plan.skipped_paths[:] = [
                path for path in plan.skipped_paths if path not in mapped_paths
            ]
        self.removed_byte_counts = {
            path: byte_count for path, byte_count in byte_counts.items() if path in plan.sizes
        }
        return plan

    def _list_saved_mutations(self) -> list[Mutation]:
        """Return the live objects that the checkpoint patches. The inputs must be linked."""
        return [
            Mutation(self._resolver.graphs[name].nodes[node_index], bool(arguments_changed))
            for name, changed_nodes in self.state.changed_nodes.items()
            for node_index, arguments_changed in changed_nodes
        ]

    def _make_undo_patches(self, mutations: dict[str, list[Mutation]]) -> list[Patch]:
        """Return patches that undo those `mutations` that the checkpoint does not overwrite.

        Args:
            mutations: By input variable, what the incomplete run changed in this process.

        Raises:
            UnsupportedObjectError: One of them cannot be undone.
        """
        if not mutations:
            return []
        overwritten_ids = {id(mutation.node) for mutation in self._list_saved_mutations()}
        patches = []
        for name, variable_mutations in mutations.items():
            for mutation in variable_mutations:
                if id(mutation.node) in overwritten_ids:
                    continue
                patch = mutation.make_undo_patch()
                if not patch:
                    raise UnsupportedObjectError(
                        f"`{name}` was first changed after the last snapshot"
                    )
                patches.append(patch)
        return patches

    def _prepare_rollback(self, mutations: dict[str, list[Mutation]]) -> None:
        """Register the actions that restore the current state, in which `mutations` are present."""
        can_fail = (
            self.candidate.is_adopted
            or any(resumer.reexecuted or resumer.with_items for resumer in self.resumers)
            or any(frame_state.call_key for frame_state in self.state.frames)
            or self.state.has_replayed_loop
            or SAVED_ITERATORS_NAME in self._saved_values
        )
        if not can_fail:
            return  # A copy of the inputs may be large.
        affected = self._list_saved_mutations() if self._is_linked else []
        for variable_mutations in mutations.values():
            affected += variable_mutations
        actions = self._rollback_actions
        actions.callback(apply_patches, [mutation.make_restore_patch() for mutation in affected])
        names = self._rebound_variables.union(
            self._saved_state.mutated_inputs, self._resolver.graphs
        )
        for name in names:
            actions.callback(self._scopes.set_value, name, self._scopes.get_value(name))
        actions.callback(make_random_rollback())
        actions.callback(restore_settings, read_settings())
        actions.callback(make_process_rollback(self._hit.effects))

    def _apply_outer_settings(self) -> None:
        """Give the path's `with` statements the settings that they must restore on exit."""
        self._snapshot_settings = read_settings()
        self._tracker.settings.set_resumed_states(self._snapshot_settings)
        for resumer in self.resumers:
            apply_setting_changes(self.state.outer_settings)
            resumer.frame.record_outer_settings(resumer.safepoint)

    def _restore_tracker(self) -> None:
        """Give the tracker what the checkpoint's run had read and written."""
        manifest = self.manifest
        written = self._rebound_variables.union(self._saved_state.lost_variables, manifest.skipped)
        if not self._is_linked:  # Mutated inputs are then replaced by copies.
            written.update(self._saved_state.mutated_inputs)
        ignored_variables = select_names(InputKind.VARIABLE, parse_keys(manifest.ignored_inputs))
        self._tracker.restore_from_snapshot(
            read_variables=[*manifest.variables_read, *ignored_variables],
            statements=[
                replace(safepoint.effects, assigned=safepoint.effects.assigned & written)
                for safepoint in self._frame.passed_safepoints
            ],
            written_variables={name for name in written if not is_internal_name(name)},
            inputs=self._get_inherited_inputs(),
            effects=self._hit.effects,
            untracked_resources=manifest.untracked_resources,
            writing_lines=self.state.writing_lines,
        )

    def _get_inherited_inputs(self) -> Inputs:
        """Return the inputs of the checkpoint's run, with current digests if it is adopted."""
        inputs = parse_inputs(self.manifest.inputs)
        for key in self.state.named_files:
            inputs.pop(key, None)
        if not self.candidate.is_adopted:
            return inputs
        current_digests = {
            key: self._resolver.compute_digest(key)
            for key in inputs
            if key.kind not in (InputKind.WRITTEN_FILE, InputKind.ALIASING)
        }
        return current_digests | {key: "" for key in inputs if key.kind is InputKind.WRITTEN_FILE}
