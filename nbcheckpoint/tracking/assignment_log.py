"""The fields of libraries that the user's calls of setters have assigned."""

import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from nbcheckpoint.serialization.scopes import UNBOUND
from nbcheckpoint.tracking.library_baselines import Slot, is_equal, is_internal_field, read_fields


class AssignedField(NamedTuple):
    """The field `slot.path[-1]` of `owner`, which had the `original` value before a setter ran.

    It is obsolete once `module` is no longer the module of `slot`.
    """

    slot: Slot
    owner: Any
    original: Any
    module: Any

    def read_value(self) -> Any:
        """Return the current value, or `UNBOUND` if the field does not exist."""
        owner, key = self.owner, self.slot.path[-1]
        if type(owner) is ModuleType:
            owner = vars(owner)
        return (owner if type(owner) is dict else read_fields(owner)).get(key, UNBOUND)


class FieldsCopy(NamedTuple):
    """The `fields` that `owner`, at `slot`, had. If `name` is given, only that one is compared."""

    owner: Any
    slot: Slot
    fields: dict[Any, Any]
    name: str | None = None


class AssignmentLog:
    """The fields of libraries that the user's calls have assigned.

    Attributes:
        initializers: For a global that starts as None, a function that has assigned it.
    """

    def __init__(self) -> None:
        self.initializers: dict[Slot, str] = {}
        self._fields: dict[Slot, AssignedField] = {}
        self._polled_copies: dict[Slot, FieldsCopy] = {}
        self._index_polled_copies()

    def is_assigned(self, slot: Slot) -> bool:
        """Return whether a setter has ever assigned the field at `slot`."""
        return slot in self._fields

    def find_initializer(self, slot: Slot) -> str | None:
        """Return the function that creates the global with which `slot` starts, on first use."""
        if len(slot.path) == 1:
            return None
        return self.initializers.get(Slot(slot.module, slot.path[:1]))

    def read_changes(self) -> list[tuple[AssignedField, Any]]:
        """Return each assigned field that differs from its original value, with its value."""
        self._poll_copies()
        changes = []
        for slot, field in self._fields.copy().items():
            if sys.modules.get(slot.module) is not field.module:
                del self._fields[slot]
            elif not is_equal([value := field.read_value()], [field.original]):
                changes.append((field, value))
        return changes

    def make_unchanged_check(self) -> Callable[[], bool]:
        """Return a function that returns True only if no field has been assigned since now."""
        self._poll_copies()
        fields = list(self._fields.values())
        values = [field.read_value() for field in fields]

        def is_unchanged() -> bool:
            self._poll_copies()
            return len(self._fields) == len(fields) and (
                not fields or is_equal([field.read_value() for field in fields], values)
            )

        return is_unchanged

    def add_field(self, slot: Slot, owner: Any, original: Any) -> None:
        """Record that the field of `owner` at `slot` is assigned, and had the value `original`."""
        if slot not in self._fields or self._fields[slot].owner is not owner:
            module = sys.modules.get(slot.module)
            self._fields[slot] = AssignedField(slot, owner, original, module)

    def record_restored_field(self, slot: Slot, owner: Any) -> None:
        """Record that a hit is about to assign the field of `owner` at `slot`, as a setter did."""
        self.add_field(slot, owner, read_fields(owner).get(slot.path[-1], UNBOUND))

    def add_changes(self, copy: FieldsCopy) -> None:
        """Record the fields that differ from their values in `copy`."""
        old, new = copy.fields, read_fields(copy.owner)
        keys = [copy.name] if copy.name else old | new
        for key in keys:
            original = old.get(key, UNBOUND)
            if not is_equal([new.get(key, UNBOUND)], [original]):
                is_item = issubclass(type(copy.owner), dict) or type(key) is not str
                is_patch = bool(copy.name) and type(new.get(key)) is FunctionType
                if is_item or is_patch or not is_internal_field(key):
                    slot = Slot(copy.slot.module, (*copy.slot.path, key))
                    self.add_field(slot, copy.owner, original)

    def add_polled_copy(self, copy: FieldsCopy) -> None:
        """Count each later difference from `copy` as an assignment, whatever code makes it."""
        self._polled_copies[Slot(copy.slot.module, (*copy.slot.path, copy.name))] = copy
        self._index_polled_copies()

    def clear_fields(self) -> None:
        """Take the current values of the assigned fields as their original ones."""
        self._poll_copies()
        self._fields.clear()

    def _poll_copies(self) -> None:
        if is_equal(self._polled_owners, self._polled_fields):  # true only if all are dicts
            return
        for key, copy in self._polled_copies.copy().items():
            self.add_changes(copy)
            self._polled_copies[key] = copy._replace(fields=read_fields(copy.owner))
        self._index_polled_copies()

    def _index_polled_copies(self) -> None:
        copies = list(self._polled_copies.values())
        self._polled_owners = [copy.owner if type(copy.owner) is dict else None for copy in copies]
        self._polled_fields = [copy.fields for copy in copies]


assignment_log = AssignmentLog()
