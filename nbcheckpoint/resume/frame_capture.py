"""Capture of one frame for a snapshot: its loops, its operands, and a function's variables."""

from collections.abc import Collection, Mapping
from inspect import getattr_static
from types import BuiltinMethodType, FunctionType, MemberDescriptorType, MethodType
from typing import Any

from nbcheckpoint.errors import USER_CODE_ERRORS, Reason, UnsupportedObjectError
from nbcheckpoint.instrumentation.call_sites import Operand, Unpacking
from nbcheckpoint.instrumentation.code_scope import LOCAL_SCOPE
from nbcheckpoint.instrumentation.safepoints import get_accumulated_values
from nbcheckpoint.resume.frame import has_same_items
from nbcheckpoint.resume.resources import capture_resources, is_open_file, is_read_only_stream
from nbcheckpoint.resume.run_point import FramePoint
from nbcheckpoint.resume.state import (
    CELL_SCOPE,
    ENTRY_ROLLBACKS_NAME,
    ITEM_EDITS_NAME,
    ResumeState,
    add_frame_prefix,
    make_accumulator_value_name,
    make_iterator_value_name,
    make_operand_value_name,
    select_frame_values,
)
from nbcheckpoint.resume.unbound_variables import list_unbound_variables
from nbcheckpoint.serialization.capture import CaptureRequest
from nbcheckpoint.serialization.containers import has_exact_type
from nbcheckpoint.serialization.iterators import create_closed_bar, is_progress_bar
from nbcheckpoint.serialization.object_graph import ObjectGraph
from nbcheckpoint.serialization.scopes import (
    UNBOUND,
    Scopes,
    make_variable_name,
    split_variable_name,
)
from nbcheckpoint.tracking.hooks import HookedCallable
from nbcheckpoint.tracking.tracker import DependencyTracker

# Reading an attribute through one of these descriptors runs no other code.
_SIMPLE_DESCRIPTOR_TYPES = (
    *(FunctionType, classmethod, staticmethod, MemberDescriptorType, HookedCallable),
    *(type(list.append), type(vars(dict)["fromkeys"])),
)


class FrameCapture:
    """The part of a snapshot with `state` that belongs to the frame at `point`.

    Args:
        tracker: The tracker of the run's dependencies.
    """

    def __init__(self, point: FramePoint, state: ResumeState, tracker: DependencyTracker) -> None:
        self._point = point
        self._frame = point.frame
        self._state = state
        self._frame_state = state.frames[point.frame.depth]
        self._tracker = tracker

    def add_values(self, extra: CaptureRequest) -> None:
        """Add the frame's values to `extra`, and the variables that it recreates to the state.

        Raises:
            UnsupportedObjectError: The entry state of a replayed loop cannot be restored.
        """
        frame = self._frame
        own = CaptureRequest({})
        if frame.function:
            variables = frame.get_local_variables()
            saved = frame.get_own_variables()  # A resumed call gets its arguments again.
        else:
            saved = variables = self._tracker.get_assigned_variables()
        resources = capture_resources(
            saved, self._tracker.resolver.compute_fingerprint, saves_iterators=extra.saves_iterators
        )
        self._state.resources |= add_frame_prefix(resources, frame.depth)
        if frame.function:
            own.assigned_values = {name: saved[name] for name in saved if name not in resources}
            for name, cell in frame.cells.items():
                own.assigned_values[make_variable_name(CELL_SCOPE, name)] = cell
        else:
            for name in resources:
                if is_progress_bar(saved[name]):  # Its statement runs again only if it is needed.
                    own.assigned_values[name] = create_closed_bar(saved[name])
                else:
                    extra.skipped_variables.add(name)
            for name, value in get_accumulated_values(frame.scopes.notebook).items():
                own.assigned_values[make_accumulator_value_name(name)] = value
        self._add_operands(own)
        self._register_secrets()
        try:
            self._add_loop_values(own, variables, resources)
        finally:
            extra.assigned_values |= add_frame_prefix(own.assigned_values, frame.depth)
            linked_names = dict.fromkeys(own.linked_only_variables)
            extra.linked_only_variables.update(add_frame_prefix(linked_names, frame.depth))

    def check_saved_values(
        self,
        skipped_variables: Collection[str],
        lost_variables: Mapping[str, str],
        lost_internal_values: Mapping[str, Reason],
    ) -> list[str]:
        """Check that the frame can resume without the values that could not be saved.

        Args:
            skipped_variables, lost_variables: Those of the notebook, as for `plan_reexecution`.
            lost_internal_values: Why each internal value of any frame could not be saved.

        Returns:
            The notebook's variables that would be missing after the resumed run.

        Raises:
            UnsupportedObjectError: The frame needs one of those values.
        """
        frame, safepoint, _, site = self._point
        operand_names = set(map(make_operand_value_name, self._frame_state.saved_operands))
        lost_locals = {}
        for name, reason in select_frame_values(lost_internal_values, frame.depth).items():
            scope = split_variable_name(name)[0]
            if scope == LOCAL_SCOPE:
                lost_locals[name] = reason.message
            elif site and name in operand_names:
                raise UnsupportedObjectError(
                    f"a value that the call at line {site.node.lineno} uses cannot be saved "
                    f"({reason})"
                )
            elif scope != CELL_SCOPE:  # A cell is lost only together with its variable.
                raise UnsupportedObjectError(f"the loop's state cannot be saved ({reason})")
        if frame.function:
            frame.plan_reexecution(safepoint, self._state, (), lost_locals)
            return []
        state = self._state
        reexecuted = frame.plan_reexecution(safepoint, state, skipped_variables, lost_variables)
        names = list_unbound_variables(frame, safepoint, state, lost_variables, reexecuted)
        return [name for name in names if name not in skipped_variables]

    def _register_secrets(self) -> None:
        """Make the snapshot hide each local string whose name marks it as a secret."""
        strings = {
            split_variable_name(name)[1]: value
            for name, value in self._frame.get_local_variables().items()
            if type(value) is str
        }
        if strings:
            self._tracker.resolver.secrets.infer_from_variables({LOCAL_SCOPE: strings})

    def _add_operands(self, own: CaptureRequest) -> None:
        """Add to `own` each operand of the pending call that a lookup would not give again."""
        if not (site := self._point.site):
            return
        self._frame_state.call_key = site.key
        for operand in site.operands:
            value = self._frame.operands.get(operand.number, UNBOUND)
            if value is not UNBOUND and not _is_current(operand, value, self._frame.scopes):
                self._frame_state.saved_operands.append(operand.key)
                own.assigned_values[make_operand_value_name(operand.key)] = value

    def _add_loop_values(
        self, own: CaptureRequest, variables: dict[str, Any], resources: Collection[str]
    ) -> None:
        """Add to `own` the iterator of each enclosing loop, or the rollback to its entry.

        Raises:
            UnsupportedObjectError: The entry state of a replayed loop cannot be restored.
        """
        input_graphs = list(self._tracker.read_graphs.values())
        recreated_variables = set(resources).union(
            name
            for name, value in variables.items()
            if is_open_file(value) or is_read_only_stream(value)
        )
        values = own.assigned_values
        for depth, loop in enumerate(self._point.loops):
            if loop.entry_state:
                rollback = loop.entry_state.make_rollback(recreated_variables)
                if not rollback.is_empty:
                    values.setdefault(ENTRY_ROLLBACKS_NAME, {})[depth] = tuple(rollback)
            if edited_lists := loop.item_edits.capture_lists():
                values.setdefault(ITEM_EDITS_NAME, {})[depth] = edited_lists
            if loop.is_saved and loop.site.iterable:
                value_name = make_iterator_value_name(depth)
                values[value_name] = loop.counter.iterator, loop.sources
                # Iterating over an input must not cause a copy of it to be stored.
                if any(
                    _is_in_graph(data, graph) for data in loop.sources for graph in input_graphs
                ):
                    own.linked_only_variables.add(value_name)


def _is_in_graph(source: Any, graph: ObjectGraph) -> bool:
    """Return whether `source` may be part of `graph`. Any view of a dict may be."""
    return (
        getattr(source, "mapping", None) is not None
        or graph.get_node_index(source) is not None
        or (source is graph.root and bool(graph.nodes))
    )


def _is_current(operand: Operand, value: Any, scopes: Scopes) -> bool:
    """Return whether `operand` is a lookup without side effects that still gives `value`."""
    if not operand.path:
        return False
    current = _look_up_path(operand.path, scopes)
    if operand.unpacking is not Unpacking.NONE:
        return has_same_items(current, value)
    is_method = has_exact_type(value, (MethodType, BuiltinMethodType))
    return current is value or (is_method and type(current) is type(value) and current == value)


def _look_up_path(path: tuple[str, ...], scopes: Scopes) -> Any:
    """Return the value at `path`; `UNBOUND` if there is none, or if only user code can tell."""
    value = scopes.get_value(path[0])
    scope, name = split_variable_name(path[0])
    if value is UNBOUND and scope != LOCAL_SCOPE:
        value = scopes.get_value(make_variable_name("builtins", name))
    for attribute in path[1:]:
        static = getattr_static(value, attribute, UNBOUND)
        is_descriptor = hasattr(type(static), "__get__")
        if static is UNBOUND or (
            is_descriptor and not has_exact_type(static, _SIMPLE_DESCRIPTOR_TYPES)
        ):
            return UNBOUND
        try:
            value = getattr(value, attribute)
        except USER_CODE_ERRORS:
            return UNBOUND
    return value
