"""Tracks the library settings that a run can read and those that it changes, and restores them."""

import ast
import base64
import re
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from importlib import import_module
from operator import call
from types import ModuleType
from typing import Any, NamedTuple, Self
lazy import pickle

lazy import cloudpickle

from nbcheckpoint.errors import USER_CODE_ERRORS, Reason, ReasonCode, summarize_error
from nbcheckpoint.serialization.containers import has_exact_type
from nbcheckpoint.serialization.scopes import Namespace, is_local_module
from nbcheckpoint.tracking.dispatcher import Subscription
from nbcheckpoint.tracking.files.digests import compute_names_digest
from nbcheckpoint.tracking.hooks import Hook, HookedCall
from nbcheckpoint.tracking.inputs import InputKey, InputKind, Inputs
from nbcheckpoint.tracking.library_settings import SETTING_GROUPS, SettingValues

# The overrides of each group, by its name in `SETTING_GROUPS`.
type SettingStates = Mapping[str, SettingValues]
# The JSON form of the values to assign, by group and setting.
type SettingChanges = dict[str, SettingValues]
type Fingerprinter = Callable[[Any], str]
# Receives a clause that says which library state was not restored, and why.
type FailureReporter = Callable[[str], None]

_DEFAULT_DIGEST = "default"
_JSON_SCALAR_TYPES = (type(None), bool, int, float, str)
_PICKLE_FIELD = "pickle"
_SETTER_PATTERN = re.compile(r"(re)?set.*|use.*|rc.*|update|.*filter.*|basicConfig|disable")
# Calls that return the object which holds a setting.
_HOLDER_GETTERS = ("getcontext", "getLogger")


class SettingInput(NamedTuple):
    """The settings of `group`, except for those that the run had `overwritten` before any read."""

    group: str
    overwritten: tuple[str, ...] = ()

    @classmethod
    def from_key(cls, key: InputKey) -> Self:
        """Return the fields of a key of kind `SETTING`."""
        group, *overwritten = key.name.split(",")
        return cls(group, tuple(overwritten))

    def to_key(self) -> InputKey:
        """Return the key of this input."""
        return InputKey(InputKind.SETTING, ",".join([self.group, *self.overwritten]))

    def compute_digest(self, overrides: SettingValues, compute_fingerprint: Fingerprinter) -> str:
        """Return the digest of this input, given the `overrides` of its group."""
        lines = []
        for name, value in SETTING_GROUPS[self.group].select_inputs(overrides).items():
            if name not in self.overwritten:
                text = repr(value)
                has_address = callable(value) or " at 0x" in text
                lines.append(f"{name}={compute_fingerprint(value) if has_address else text}")
        return compute_names_digest(sorted(lines)) if lines else _DEFAULT_DIGEST


class CodeReach(NamedTuple):
    """The top-level `packages` that some code can reach, and its attribute `names` and markers."""

    packages: set[str]
    names: set[str]

    def list_groups(self) -> list[str]:
        """Return the names of the groups that the code may read."""
        return [
            name
            for name, group in SETTING_GROUPS.items()
            if not self.packages.isdisjoint(group.packages)
            or not self.names.isdisjoint(group.code_names)
        ]


def read_settings(group_names: Iterable[str] = SETTING_GROUPS) -> SettingStates:
    """Return the current overrides of the groups `group_names`."""
    return {name: SETTING_GROUPS[name].read_overrides() for name in group_names}


def find_setting_changes(old: SettingStates, new: SettingStates) -> SettingChanges:
    """Return the changes that turn `old` into `new`. A value that cannot be pickled is omitted."""
    return _encode_changes(_find_changes(old, new))[0]


def warn_about_failure(message: str) -> None:
    """Issue a warning with `message`, which says that some library state was not restored."""
    warnings.warn_explicit(f"{message}, so set it again", UserWarning, "nbcheckpoint", 0)


def apply_setting_changes(
    changes: SettingChanges, report_failure: FailureReporter = warn_about_failure
) -> None:
    """Assign the settings in `changes`, and import their libraries if necessary."""
    for group_name, values in changes.items():
        for name, value in values.items():
            try:
                group = SETTING_GROUPS[group_name]
                group.write_value(import_module(group.module), name, _decode_value(value))
            except USER_CODE_ERRORS as error:  # The library may have another version by now.
                cause = summarize_error(error)
                report_failure(f"the setting {name!r} of {group_name} was not restored ({cause})")


def restore_settings(states: SettingStates) -> None:
    """Return the settings to `states`, which `read_settings` returned in this process."""
    for group_name, values in _find_changes(read_settings(states), states).items():
        group = SETTING_GROUPS[group_name]
        for name, value in values.items():
            group.write_value(sys.modules[group.module], name, value)


def merge_setting_changes(older: SettingChanges, newer: SettingChanges) -> SettingChanges:
    """Return the changes that have the effect of `older` followed by `newer`."""
    merged = dict(older)
    for group_name, values in newer.items():
        unchanged = {
            name: old for name, old in older.get(group_name, {}).items() if name not in values
        }
        merged[group_name] = unchanged | values
    return merged


def _find_changes(old: SettingStates, new: SettingStates) -> SettingStates:
    return {
        name: changes
        for name, overrides in new.items()
        if (changes := SETTING_GROUPS[name].find_changes(old.get(name, {}), overrides))
    }


def _encode_changes(changes: SettingStates) -> tuple[SettingChanges, list[str]]:
    """Return the JSON form of `changes`, and the settings whose values have none."""
    encoded: SettingChanges = {}
    unsaved_names = []
    for group_name, values in changes.items():
        for name, value in values.items():
            try:
                encoded.setdefault(group_name, {})[name] = _encode_value(value)
            except USER_CODE_ERRORS:
                unsaved_names.append(name)
    return encoded, unsaved_names


def is_json_value(value: Any) -> bool:
    """Return whether `value` is a scalar or a nested list that JSON preserves exactly."""
    if type(value) is list:
        return all(map(is_json_value, value))
    return has_exact_type(value, _JSON_SCALAR_TYPES)


def _encode_value(value: Any) -> Any:
    if is_json_value(value):
        return value
    return {_PICKLE_FIELD: base64.b64encode(cloudpickle.dumps(value)).decode()}


def _decode_value(value: Any) -> Any:
    return pickle.loads(base64.b64decode(value[_PICKLE_FIELD])) if type(value) is dict else value


def can_read_settings(statement: ast.stmt, namespace: Namespace) -> bool:
    """Return False if `statement` is an import, or only assigns constants to settings.

    Args:
        namespace: The variables that it is about to run with.
    """
    match statement:
        case ast.Import() | ast.ImportFrom() | ast.FunctionDef(decorator_list=[]):
            return False
        case ast.Assign(targets=[ast.Attribute(holder) | ast.Subscript(holder)], value=value):
            return not (_is_holder(holder, namespace) and _is_constant(value))
        case ast.Expr(ast.Call(ast.Attribute(holder, name), arguments, keywords)):
            values = [*arguments, *(keyword.value for keyword in keywords)]
            is_setter = _SETTER_PATTERN.fullmatch(name) and _is_holder(holder, namespace)
            return not (is_setter and all(map(_is_constant, values)))
    return True


def _is_holder(node: ast.expr, namespace: Namespace) -> bool:
    """Return whether `node` is a library or a part of one, as opposed to the user's data."""
    match node:
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name)):
            return name in _HOLDER_GETTERS
        case ast.Attribute(owner):
            return _is_holder(owner, namespace)
        case ast.Name(name):
            value = namespace.get(name)
            is_library = type(value) is ModuleType and not is_local_module(value)
            return is_library or name == "rcParams"
    return False


def _is_constant(node: ast.expr) -> bool:
    """Return whether `node` consists of literals, names and attributes such as `torch.float64`."""
    return not any(
        isinstance(child, ast.Call | ast.Subscript)
        or (isinstance(child, ast.Attribute) and not isinstance(child.value, ast.Name))
        for child in ast.walk(node)
    )


class SettingTracker:
    """Tracks one run's use of the settings, from the moment of its creation."""

    def __init__(self, compute_fingerprint: Fingerprinter) -> None:
        self._compute_fingerprint = compute_fingerprint
        self._initial = read_settings()
        self._resumed: SettingStates | None = None
        self._used_groups: set[str] = set()
        self._overwritten: dict[str, list[str]] = {}  # for each group that may have been read
        self._is_call = False
        self._unsaved_names: list[str] = []

    def await_imports(self, subscription: Subscription) -> None:
        """Make pandas' options observable as soon as pandas is imported during `subscription`."""
        if "pandas" not in sys.modules:
            subscription.call_after_import("pandas", partial(_prepare_group, "pandas.display"))

    def create_hooks(self) -> list[Hook]:
        """Return the hooks for the functions that read or assign a group."""
        return [
            Hook(module, function, partial(observer, name))
            for name, group in SETTING_GROUPS.items()
            for functions, observer in (
                (group.readers, self._handle_read),
                (group.writers, self._handle_write),
            )
            for module, function in functions
        ]

    def set_initial_states(self, states: SettingStates) -> None:
        """Take `states` as those that their groups had when the run began."""
        self._initial = {**self._initial, **states}

    def set_resumed_states(self, states: SettingStates) -> None:
        """Take `states` as those of the snapshot that the run has resumed from."""
        self._resumed = states

    def record_call(self) -> None:
        """Record that the run is a call, whose statements are not reported."""
        self._is_call = True

    def record_reach(self, reach: CodeReach) -> None:
        """Record that code with this `reach` is about to run."""
        for name in reach.list_groups():
            self.record_read(name)

    def record_read(self, group_name: str) -> None:
        """Record that the run may be about to read the group `group_name`."""
        group = SETTING_GROUPS.get(group_name)
        if group and group_name not in self._overwritten:
            self._used_groups.add(group_name)
            changes = group.find_changes(self._initial[group_name], group.read_overrides())
            self._overwritten[group_name] = sorted(name for name in changes if "," not in name)

    def collect_usage(
        self, reach: CodeReach, inherited_inputs: Inputs
    ) -> tuple[Inputs, SettingChanges]:
        """Return the inputs and the changes of the run so far.

        Args:
            reach: What its code can reach.
            inherited_inputs: The inputs of the snapshot that it resumed. Their groups are omitted.
        """
        reached_groups = set(reach.list_groups())
        changeable_groups = [
            name
            for name, group in SETTING_GROUPS.items()
            if name in reached_groups or not group.has_implicit_changes
        ]
        states = read_settings(changeable_groups)
        changes = _find_changes(self._initial, states)
        input_groups = reached_groups | self._used_groups
        if reach.packages - sys.stdlib_module_names - {"nbcheckpoint"}:
            input_groups |= {"warnings", "logging.collectors"}  # Any library may warn or log.
        inputs = {}
        for name in sorted(input_groups.difference(_list_groups(inherited_inputs))):
            # After a temporary change, the run may have read the initial value.
            overwritten = () if self._is_call else self._overwritten.get(name, ())
            lasting = filter(changes.get(name, {}).__contains__, overwritten)
            setting = SettingInput(name, tuple(lasting))
            digest = setting.compute_digest(self._initial[name], self._compute_fingerprint)
            inputs[setting.to_key()] = digest
        if self._resumed is not None:  # The end of a `with` reverts the snapshot's changes.
            later_changes = dict(_find_changes(self._resumed, states))
            changes = merge_setting_changes(later_changes, dict(changes))
        encoded_changes, self._unsaved_names = _encode_changes(changes)
        return inputs, encoded_changes

    def get_uncacheable_reason(self) -> Reason | None:
        """Return why a hit cannot repeat the changes that `collect_usage` found, if it cannot."""
        if not self._unsaved_names:
            return None
        message = f"it assigns the setting `{self._unsaved_names[0]}` a value that cannot be saved"
        return Reason(ReasonCode.CHANGED_INPUT, message)

    def _handle_read(self, name: str, _: HookedCall) -> None:
        self.record_read(name)

    def _handle_write(self, name: str, _: HookedCall) -> None:
        self._used_groups.add(name)


class SettingMonitor:
    """A quick test of whether the groups `group_names` still have their current `states`."""

    def __init__(self, group_names: Collection[str]) -> None:
        self.states = read_settings(group_names)
        self._checks = [SETTING_GROUPS[name].make_unchanged_check() for name in group_names]

    @classmethod
    def from_keys(cls, keys: Iterable[InputKey]) -> Self | None:
        """Return a monitor for the settings among the inputs `keys`, or None if there are none."""
        group_names = _list_groups(keys)
        return cls(group_names) if group_names else None

    def is_unchanged(self) -> bool:
        """Return whether all groups are as they were when this monitor was created."""
        return all(map(call, self._checks))


def _list_groups(keys: Iterable[InputKey]) -> list[str]:
    return [SettingInput.from_key(key).group for key in keys if key.kind is InputKind.SETTING]


def _prepare_group(name: str) -> None:
    SETTING_GROUPS[name].read_overrides()
