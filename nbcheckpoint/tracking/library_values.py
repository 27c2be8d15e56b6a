"""Tracks the global state of any library by value.

An *override* is a field that the user has changed through a setter, or a difference from the
package's baseline other than one in a cache. Those at the start of a run are an input, and a hit
assigns those that the run made.
"""

import json
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from enum import Enum
from functools import partial
from importlib import import_module
from inspect import getattr_static
from itertools import takewhile
from pathlib import Path
from random import Random
from types import LazyImportType, MethodType
from typing import Any, NamedTuple, Self

from nbcheckpoint.errors import (
    USER_CODE_ERRORS,
    Reason,
    ReasonCode,
    UnsupportedObjectError,
    summarize_error,
)
from nbcheckpoint.serialization.bytecode import AttributePath
from nbcheckpoint.serialization.containers import has_exact_type
from nbcheckpoint.serialization.object_graph import ObjectGraph
from nbcheckpoint.serialization.pickle_names import list_type_keys
from nbcheckpoint.serialization.scopes import NOTEBOOK_SCOPE, UNBOUND, Namespace
from nbcheckpoint.serialization.secrets import SecretRegistry, is_credential_name
from nbcheckpoint.tracking.assignment_log import AssignedField, assignment_log
from nbcheckpoint.tracking.files.digests import compute_names_digest
from nbcheckpoint.tracking.hooks import unwrap_hooked
from nbcheckpoint.tracking.inputs import InputKey, InputKind, Inputs
from nbcheckpoint.tracking.library_baselines import (
    FieldChange,
    Slot,
    get_baseline,
    is_configuration,
    is_internal_field,
    is_watched_package,
    is_watching_imports,
    list_baseline_packages,
    list_bound_packages,
    read_fields,
    read_slot,
    write_field,
)
from nbcheckpoint.tracking.library_statements import is_scalar, is_user_definition
from nbcheckpoint.tracking.library_writers import WriterKind, find_writers
from nbcheckpoint.tracking.shared_objects import Reference, create_reference
from nbcheckpoint.tracking.value_encoding import (
    COLLECTION_TYPES,
    DEFINITION_TYPES,
    MAX_VALUE_DEPTH,
    UnsavableValueError,
    decode_value,
    encode_plain_value,
    encode_value,
    has_handle,
    is_library_definition,
)
lazy from nbcheckpoint.tracking.library_additions import (
    describe_class,
    is_generated_class,
    is_registered_instance,
)

# By a digest of the slot, the JSON form of its `module`, its `path` and the `value` to assign. One
# that a setter assigned has `is_assigned`, and may have the `initializer` that creates its owner.
type StoredValues = dict[str, dict[str, Any]]

_DEFAULT_DIGEST = "default"
_BUFFER_TYPE_KEY = "_io.BytesIO"
# Stands for a package among the overrides of a `ValueMonitor`, so that those are never empty.
_MONITOR_MARKER = ""


class Override(NamedTuple):
    """The `value` in `slot`, and the `digest` that it had when it was read.

    Attributes:
        field: The field at `slot`, if a setter has assigned it.
        leaf_ids: If `digest` does not cover all of `value`, the ids of the handles in it.
    """

    slot: Slot
    value: Any
    digest: str
    field: AssignedField | None = None
    leaf_ids: tuple[int, ...] = ()

    @property
    def is_credential(self) -> bool:
        """Whether the slot is named like a secret."""
        return any(is_credential_name(key) for key in self.slot.path if type(key) is str)


type Overrides = dict[str, Override]  # by a digest of the slot


class _AssignedObjects(NamedTuple):
    """The libraries' objects in a field, and their first `descriptions` if one is a handle."""

    references: list[Reference]
    descriptions: list[Any] | None


_assigned_objects: dict[Slot, _AssignedObjects] = {}


class ValuesInput(NamedTuple):
    """The overrides of `package`, except the slots that the run had `overwritten` before a read."""

    package: str
    overwritten: tuple[str, ...] = ()

    @classmethod
    def from_key(cls, key: InputKey) -> Self:
        """Return the fields of a key of kind `LIBRARY_VALUES`."""
        package, *overwritten = key.name.split(",")
        return cls(package, tuple(overwritten))

    def to_key(self) -> InputKey:
        """Return the key of this input."""
        return InputKey(InputKind.LIBRARY_VALUES, ",".join([self.package, *self.overwritten]))

    def compute_digest(self, overrides: Overrides) -> str:
        """Return the digest of this input, given the `overrides` of its package."""
        lines = sorted(
            f"{label}={override.digest}"
            for label, override in overrides.items()
            # Replacing an expired API key must not repeat paid work.
            if label not in self.overwritten and not override.is_credential
        )
        return compute_names_digest(lines) if lines else _DEFAULT_DIGEST


def read_overrides(package: str, secrets: SecretRegistry) -> Overrides:
    """Return the current overrides of `package`. `secrets` are left out of fingerprints."""
    baseline = get_baseline(package)
    overrides = {}
    changes = baseline.list_changes() if baseline else []
    for change in changes:
        holder, key, value = change
        slot = Slot(holder.slot.module, (*holder.slot.path, key))
        if is_generated_class(slot, value) or _is_override(change):
            label = _compute_digest(tuple(slot), secrets)[:8]
            overrides[label] = _describe_value(slot, value, secrets)
        elif holder.has_named_fields and (_is_plain_leaf(value) or is_library_definition(value)):
            change.add_to_baseline()  # This speeds up later comparisons, and keeps no data alive.
    for field, value in assignment_log.read_changes():
        if _get_package(field.slot) == package:
            label = _compute_digest(tuple(field.slot), secrets)[:8]
            overrides[label] = _describe_assignment(field, value, secrets)
    return overrides


def list_assigned_packages() -> set[str]:
    """Return the packages in which the user's calls of setters have changed a field."""
    return {_get_package(field.slot) for field, _ in assignment_log.read_changes()}


def _get_package(slot: Slot) -> str:
    return slot.module.partition(".")[0]


def _describe_value(slot: Slot, value: Any, secrets: SecretRegistry) -> Override:
    """Return the override for `value`, which is in `slot` and holds no handle."""
    description = describe_class(value) if is_generated_class(slot, value) else value
    return Override(slot, value, _compute_digest(description, secrets))


def _describe_assignment(field: AssignedField, value: Any, secrets: SecretRegistry) -> Override:
    """Return the override for the `value` that a setter has assigned to `field`.

    A handle, such as a log sink, changes while it is used, so it is described only by its settings.
    """
    leaves = list(_iter_leaves(value))
    objects = [leaf for leaf in leaves if not (_is_plain_leaf(leaf) or _has_user_code(leaf))]
    object_ids = tuple(map(id, objects))
    known = _assigned_objects.get(field.slot)
    if not known or tuple(id(reference()) for reference in known.references) != object_ids:
        descriptions = list(map(_describe_handle, objects)) if has_handle(objects) else None
        references = list(map(create_reference, objects))
        known = _assigned_objects[field.slot] = _AssignedObjects(references, descriptions)
    if known.descriptions is None:
        return _describe_value(field.slot, value, secrets)._replace(field=field)
    # An integer beside a handle is its serial number, which grows when the handle is replaced.
    other_leaves = [leaf for leaf in leaves if id(leaf) not in object_ids and type(leaf) is not int]
    digest = _compute_digest([other_leaves, known.descriptions], secrets)
    return Override(field.slot, value, digest, field, object_ids)


def _describe_handle(value: Any) -> Any:
    """Return the class of `value` and its attributes that are text or flags, if it has any."""
    if _is_plain_leaf(value) or is_library_definition(value):
        return value
    items = read_fields(value).values()
    texts = [item for item in items if type(item) in (str, bool) and " at 0x" not in str(item)]
    return [type(value).__qualname__, *texts]


def read_override_digests(secrets: SecretRegistry) -> dict[str, str]:
    """Return the digest of each override of each package."""
    return {
        label: override.digest
        for package in list_assigned_packages().union(list_baseline_packages())
        for label, override in read_overrides(package, secrets).items()
    }


def _compute_digest(value: Any, secrets: SecretRegistry) -> str:
    if type(value) is ContextVar:
        value = value.get(None)
    try:
        return compute_names_digest([json.dumps(encode_plain_value(value, None))])
    except UnsavableValueError:
        return ObjectGraph(value, secrets).fingerprint


def _is_override(change: FieldChange) -> bool:
    """Return whether `change` may affect results, as opposed to being a library's bookkeeping."""
    holder, key, value = change
    old_value = holder.baseline.get(key, UNBOUND)
    names = holder.names
    if holder.has_named_fields:
        if type(key) is not str or is_internal_field(key) or unwrap_hooked(value) is old_value:
            return False
        if type(old_value) is LazyImportType:
            return False
        names = (*names, key)
    if type(holder.owner) is Random or (type(value) is ContextVar and value.get(None) is not None):
        return True
    has_user_code = _has_user_code((key, value))
    is_plain = has_user_code or all(map(_is_plain_leaf, _iter_leaves(value)))
    is_option = not holder.has_named_fields and is_configuration(names)
    is_addition = old_value is UNBOUND or has_exact_type(old_value, (list, set))
    if _BUFFER_TYPE_KEY in list_type_keys(type(value)) and not holder.has_named_fields:
        return True
    is_unknown = is_addition and not (is_plain or (is_option and not is_library_definition(value)))
    if is_unknown and not any(is_registered_instance(change, leaf) for leaf in _iter_leaves(value)):
        return False  # It is a lazy attribute, or another library has registered its own code.
    writers = WriterKind(0)
    for module in set(holder.modules):
        writers |= find_writers(module, names[-1])
    is_memoized = WriterKind.MEMOIZER in writers
    # A queue starts empty, and a hit must not send its items again.
    is_queue = type(holder.owner) is list and not old_value and WriterKind.PUBLIC in writers
    if is_unknown:
        has_callback = any(map(callable, _iter_leaves(_list_attribute_values(value))))
        return not is_memoized and (has_callback or not (is_queue or has_handle(value)))
    was_unset = holder.has_named_fields and (old_value is None or old_value is UNBOUND)
    is_configurable = WriterKind.SETTER in writers or (
        is_configuration(names) and not (is_memoized and was_unset)
    )
    if not is_plain:
        if is_configurable and was_unset and _is_own_handle(value, holder.slot):
            return False  # The package has opened it on first use. A user's setter call is logged.
        return is_configurable and (is_library_definition(value) or not is_memoized)
    if is_queue and not (is_configurable or has_user_code):
        return False
    if is_configurable or (WriterKind.PUBLIC in writers and len(names) == 1):
        return True
    # A descriptor such as `cached_property` stores its result under its own name.
    is_memoized |= was_unset and hasattr(
        getattr_static(type(holder.owner), names[-1], None), "__get__"
    )
    is_public = not any(name.startswith("_") for name in names)
    return not is_memoized and (is_public or has_user_code)


def _is_own_handle(value: Any, slot: Slot) -> bool:
    """Return whether `value` has a class from the package of `slot`, and holds a handle."""
    is_own = type(value).__module__.partition(".")[0] == _get_package(slot)
    return is_own and has_handle(read_fields(value))  # `value` itself would be pickled by name.


def _iter_leaves(value: Any, max_depth: int = MAX_VALUE_DEPTH) -> Iterator[Any]:
    """Yield the items of nested built-in containers, partial functions and bound methods."""
    cls = type(value)
    if not max_depth:
        yield value
        return
    if cls is dict:
        children = [*value, *value.values()]
    elif cls in COLLECTION_TYPES.values():
        children = list(value)
    elif cls is partial:
        children = [value.func, value.args, value.keywords]
    elif cls in (MethodType, classmethod, staticmethod):
        children = [value.__func__]
    elif cls is property:
        children = [value.fget, value.fset]
    else:
        yield value
        return
    for child in children:
        yield from _iter_leaves(child, max_depth - 1)


def _is_plain_leaf(value: Any) -> bool:
    return value is UNBOUND or is_scalar(value) or issubclass(type(value), (Enum, Path))


def _has_user_code(value: Any) -> bool:
    """Return whether `value` contains a definition of the user's, or an instance of one."""
    for leaf in _iter_leaves(value):
        definition = leaf if issubclass(type(leaf), DEFINITION_TYPES) else type(leaf)
        # Generated code names no module that is imported.
        if is_user_definition(definition) and getattr(definition, "__module__", "") in sys.modules:
            return True
    return False


def _holds_user_code(value: Any) -> bool:
    """Return whether `value` has user code, or an instance that has some in an attribute."""
    return _has_user_code(value) or _has_user_code(_list_attribute_values(value))


def _list_attribute_values(value: Any) -> list[Any]:
    """Return the values of the attributes of the instances that `value` contains."""
    return [
        item
        for leaf in _iter_leaves(value)
        if not (_is_plain_leaf(leaf) or issubclass(type(leaf), DEFINITION_TYPES))
        for item in read_fields(leaf).values()
    ]


def _format_slot(slot: Slot) -> str:
    names = (key for key in slot.path if type(key) is str and key.isidentifier())
    return ".".join([slot.module, *names])


def _encode_assignment(
    override: Override, namespace: Namespace, secrets: SecretRegistry
) -> dict[str, Any]:
    """Return an entry of `StoredValues` with the current value in the slot of `override`.

    The likely secrets in that value are added to `secrets`.

    Raises:
        UnsavableValueError: The value or its slot has no JSON form, or the slot no longer exists.
    """
    slot = override.slot
    try:
        value = read_fields(_find_owner(slot)).get(slot.path[-1], UNBOUND)
    except KeyError as error:
        raise UnsavableValueError from error
    if is_generated_class(slot, value):  # Its name denotes nothing until its factory has run.
        raise UnsavableValueError
    secrets.infer_from_variables({str(slot.path[-1]): value})
    path = [encode_plain_value(key, namespace) for key in slot.path]
    encoded_value = encode_value(value, namespace, secrets, slot.path[-1])
    entry = {"module": slot.module, "path": path, "value": encoded_value}
    if override.field:
        entry |= {"is_assigned": True, "initializer": assignment_log.find_initializer(slot)}
    return entry


def _find_owner(slot: Slot) -> Any:
    """Return the object that has the field `slot.path[-1]`."""
    return read_slot(Slot(slot.module, slot.path[:-1]))


def read_stored_values(namespace: Namespace, secrets: SecretRegistry) -> StoredValues:
    """Return the overrides that can be saved: those of setters, and of `namespace`'s packages."""
    stored = {}
    for package in sorted(list_assigned_packages().union(list_bound_packages(namespace))):
        for label, override in read_overrides(package, secrets).items():
            with suppress(UnsavableValueError):
                stored[label] = _encode_assignment(override, namespace, secrets)
    return stored


def check_owners(stored: StoredValues) -> None:
    """Verify that the objects to which `assign_values` would assign the `stored` values exist.

    Raises:
        UnsupportedObjectError: The library creates one on first use, which has not happened yet.
    """
    slots = {label: Slot(entry["module"], tuple(entry["path"])) for label, entry in stored.items()}
    for label, slot in slots.items():
        prefixes = (Slot(slot.module, slot.path[:length]) for length in range(len(slot.path)))
        if stored[label].get("initializer") or any(
            map(list(slots.values()).__contains__, prefixes)
        ):
            continue  # `assign_values` creates the owner.
        # Any other key may refer to a variable that the hit has not bound yet.
        owner_slot = Slot(slot.module, tuple(takewhile(is_scalar, slot.path[:-1])))
        import_module(slot.module)
        try:
            read_slot(owner_slot)
        except KeyError:
            message = f"it changes `{_format_slot(owner_slot)}`, which does not exist yet"
            raise UnsupportedObjectError(message) from None


def assign_values(
    stored: StoredValues, namespace: Namespace, report_failure: Callable[[str], None]
) -> Callable[[], None]:
    """Assign the `stored` values, which may refer to variables of `namespace`, to their slots.

    Returns:
        A function that assigns the previous values again.
    """
    rollback = ExitStack()
    for entry in stored.values():
        slot = Slot(entry["module"], tuple(entry["path"]))
        try:
            slot = slot._replace(path=tuple(decode_value(key, namespace) for key in slot.path))
            variables = vars(import_module(slot.module))
            if (initializer := entry.get("initializer")) and variables[slot.path[0]] is None:
                variables[initializer]()
            owner, value = _find_owner(slot), decode_value(entry["value"], namespace)
            get_baseline(_get_package(slot))
            if entry.get("is_assigned"):
                assignment_log.record_restored_field(slot, owner)
            previous_value = read_fields(owner).get(slot.path[-1], UNBOUND)
            write_field(owner, slot.path[-1], value)
            rollback.callback(write_field, owner, slot.path[-1], previous_value)
        except USER_CODE_ERRORS as error:  # The library may have another version by now.
            report_failure(f"`{_format_slot(slot)}` was not restored ({summarize_error(error)})")
    return rollback.close


class ValueTracker:
    """Tracks the overrides that one run depends on, and those that it makes.

    Args:
        namespace: The notebook's variables.
        secrets: The secrets that the store replaces with placeholders.
        record_paths: Makes the variables at some paths inputs of the run.
        ignore: The packages whose changes need not be repeatable.
    """

    def __init__(
        self,
        namespace: Namespace,
        secrets: SecretRegistry,
        record_paths: Callable[[list[AttributePath]], None],
        ignore: Collection[str],
    ) -> None:
        self._namespace = namespace
        self._secrets = secrets
        self._record_paths = record_paths
        self._ignore = ignore
        self._initial: dict[str, Overrides] = {}  # by package
        self._overwritten: dict[str, set[str]] = {}  # for each package that may have been read
        self._before_statement: dict[str, Overrides] = {}  # if a hit repeats the last one
        self._repeated_digests: dict[str, str] = {}  # of the overrides that such statements made
        self._has_started = False
        self._has_all_packages = False
        self._unsaved_slot: Slot | None = None

    def set_initial_overrides(self, overrides: Mapping[str, Overrides]) -> None:
        """Take `overrides`, which are those of a `ValueMonitor`, as those from before the run."""
        self._initial |= overrides
        self._has_started = self._initial.pop(_MONITOR_MARKER, None) is not None

    def record_reach(self, packages: Iterable[str], *, can_read: bool = True) -> None:
        """Record that code is about to run that can change, and if `can_read`, read `packages`."""
        if not is_watching_imports():
            return
        for package in list_assigned_packages().difference(self._initial):
            # Any code can call a setter. Those that are new since the start are the run's own.
            self._initial[package] = {} if self._has_started else self._read(package)
        self._has_started = True
        for package in packages:
            is_new = package not in self._initial
            if is_new:
                self._initial[package] = {} if self._has_all_packages else self._read(package)
            if can_read and package not in self._overwritten:
                initial = self._initial[package]
                current = initial if is_new else self._read(package)
                self._overwritten[package] = _find_changed_labels(initial, current)
                self._record_user_code(initial)

    def record_statement(self, repeated_packages: Collection[str]) -> None:
        """Record the start of a statement whose changes of `repeated_packages` a hit repeats."""
        self._record_repeated_changes()
        packages = list_assigned_packages().union(repeated_packages) if repeated_packages else ()
        self._before_statement = {package: self._read(package) for package in packages}

    def record_local_import(self) -> None:
        """Record that a local module is about to be imported, and so may change any package."""
        self.record_reach(list_baseline_packages(), can_read=False)
        self._has_all_packages = True

    def collect_usage(
        self,
        packages: Collection[str],
        configured_packages: Collection[str],
        inherited: Inputs,
    ) -> tuple[Inputs, StoredValues]:
        """Return the inputs and the changes of the run so far.

        Args:
            packages: What its code can reach.
            configured_packages: Those that need an input even if they have no baseline.
            inherited: The inputs of the snapshot that it resumed. Their packages are omitted.
        """
        self.record_reach(packages, can_read=False)
        if self._has_all_packages:
            self.record_reach(list_baseline_packages(), can_read=False)
        self._record_repeated_changes()
        inherited_packages = list_keyed_packages(inherited)
        self._unsaved_slot = None
        inputs = {}
        stored = {}
        for package, initial in self._initial.items():
            current = self._read(package)
            labels = _find_changed_labels(initial, current)
            is_tracked = initial or package in configured_packages or is_watched_package(package)
            is_used = labels or (is_tracked and package in packages and package in sys.modules)
            if is_used and package not in inherited_packages:
                overwritten = labels & self._overwritten.get(package, set())
                values_input = ValuesInput(package, tuple(sorted(overwritten)))
                inputs[values_input.to_key()] = values_input.compute_digest(initial)
            for label, override in (initial | current).items():
                if label not in labels:
                    continue
                try:
                    stored[label] = _encode_assignment(override, self._namespace, self._secrets)
                except UnsavableValueError:
                    is_repeated = self._repeated_digests.get(label) == override.digest
                    if not is_repeated and package not in self._ignore:
                        self._unsaved_slot = override.slot
        return inputs, stored

    def get_uncacheable_reason(self) -> Reason | None:
        """Return why a hit cannot repeat the changes that `collect_usage` found, if it cannot."""
        if self._unsaved_slot is None:
            return None
        message = (
            f"it assigns `{_format_slot(self._unsaved_slot)}` a value that a hit cannot restore; "
            "keep that value in a variable, or assign it in an earlier cell"
        )
        return Reason(ReasonCode.CHANGED_INPUT, message)

    def _record_repeated_changes(self) -> None:
        """Record the overrides that the last statement has made, if a hit repeats it."""
        if not self._before_statement:
            return
        for package in list_assigned_packages().union(self._before_statement):
            old, new = self._before_statement.get(package, {}), self._read(package)
            for label in _find_changed_labels(old, new):
                self._repeated_digests[label] = (old | new)[label].digest

    def _read(self, package: str) -> Overrides:
        return read_overrides(package, self._secrets)

    def _record_user_code(self, overrides: Overrides) -> None:
        """Make the variables among the handles in `overrides`, or read by its code, inputs."""
        if handle_ids := {leaf for override in overrides.values() for leaf in override.leaf_ids}:
            variables = self._namespace.copy().items()
            self._record_paths(
                [(name,) for name, value in variables if id(value) in handle_ids and name[0] != "_"]
            )
        values = [override.value for override in overrides.values()]
        if values := list(filter(_holds_user_code, values)):
            references = ObjectGraph(values, self._secrets).read_references
            self._record_paths([path for scope, path in references if scope == NOTEBOOK_SCOPE])


class ValueMonitor:
    """A test of whether `packages` still have their current `overrides`, and no setter has run."""

    def __init__(self, packages: Iterable[str], secrets: SecretRegistry) -> None:
        self._are_assignments_unchanged = assignment_log.make_unchanged_check()
        self._packages = list(packages)
        self.overrides = {
            package: read_overrides(package, secrets)
            for package in (*self._packages, *list_assigned_packages(), _MONITOR_MARKER)
        }
        self._secrets = secrets
        # By package, a faster test of whether it is as the first full comparison found it.
        self._checks: dict[str, Callable[[], bool] | None] = {}

    @classmethod
    def from_keys(cls, keys: Collection[InputKey], secrets: SecretRegistry) -> Self | None:
        """Return a monitor for the packages among the inputs `keys`, or None if there are none."""
        packages = list_keyed_packages(keys)
        has_other_packages = any(key.kind is InputKind.UNCONFIGURED_PACKAGES for key in keys)
        return cls(packages, secrets) if packages or has_other_packages else None

    def is_unchanged(self) -> bool:
        """Return whether all packages are as they were when this monitor was created."""
        return self._are_assignments_unchanged() and all(
            map(self._is_package_unchanged, self._packages)
        )

    def _is_package_unchanged(self, package: str) -> bool:
        overrides = self.overrides[package]
        if check := self._checks.get(package):
            if check():
                return all(
                    override.leaf_ids
                    or _compute_digest(override.value, self._secrets) == override.digest
                    for override in overrides.values()
                )
            self._checks[package] = None  # A package that keeps changing would pay for both tests.
        # A new check precedes the comparison, so that it notices what another thread changes.
        baseline = None if package in self._checks else get_baseline(package)
        check = baseline.make_unchanged_check() if baseline else None
        if not is_watched_package(package):  # It has only the fields that setters assign.
            check = self._are_assignments_unchanged
        if _find_changed_labels(overrides, read_overrides(package, self._secrets)):
            return False
        self._checks[package] = check
        return True


def list_keyed_packages(keys: Iterable[InputKey]) -> list[str]:
    """Return the packages whose overrides are among the inputs `keys`."""
    return [
        ValuesInput.from_key(key).package for key in keys if key.kind is InputKind.LIBRARY_VALUES
    ]


def _find_changed_labels(old: Overrides, new: Overrides) -> set[str]:
    return {
        label
        for label in old.keys() | new.keys()
        if label not in old
        or label not in new
        or (old[label].digest, old[label].leaf_ids) != (new[label].digest, new[label].leaf_ids)
    }
