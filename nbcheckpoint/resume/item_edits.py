"""The edits that a loop's body makes to lists that its generator reads again, as `os.walk` does."""

import sys
from collections.abc import Iterator
from typing import Any

# By the number of an item, the contents of its lists once the body has finished with it.
type ListsByItem = dict[int, list[list[Any]]]

_MAX_TUPLE_DEPTH = 2  # as in `enumerate(os.walk(path))`


class ItemEdits:
    """Records the edits to the lists in a loop's tuples, and repeats them when it is replayed.

    Attributes:
        replayed_lists: What `capture_lists` returned in the run that is being replayed.
        current_lists: The lists of the current item.
    """

    def __init__(self) -> None:
        self.replayed_lists: ListsByItem = {}
        self.current_lists: list[list[Any]] = []
        self._item_number = 0
        self._initial_contents: list[list[Any]] = []
        self._edited_lists: ListsByItem = {}

    @property
    def has_edits(self) -> bool:
        """Whether the body has edited a list of a finished item."""
        return bool(self._edited_lists)

    def start_item(self, item_number: int, item: Any) -> None:
        """Record the lists in `item`, which the body is about to receive."""
        self._item_number = item_number
        self.current_lists = list(_iter_name_lists(item, _MAX_TUPLE_DEPTH))
        self._initial_contents = list(map(list, self.current_lists))

    def finish_item(self) -> None:
        """Repeat and record the edits to the current item, before the generator continues."""
        lists = self.current_lists
        self.current_lists = []
        replayed = self.replayed_lists.pop(self._item_number, ())
        for live_list, contents in zip(lists, replayed, strict=False):
            live_list[:] = contents
        if not all(map(_is_name_list, lists)) or lists != self._initial_contents:
            self._edited_lists[self._item_number] = list(map(list, lists))

    def capture_lists(self) -> ListsByItem:
        """Return the lists to save with a snapshot.

        Those of the current item are not copied. They are then loaded as the objects that the
        variables hold, so the rest of the body can still edit them.
        """
        if not self.current_lists:
            return self._edited_lists
        lists = self.replayed_lists.get(self._item_number, self.current_lists)
        return self._edited_lists | {self._item_number: lists}


def find_element(item: Any) -> tuple[Any, bool] | None:
    """Return the XML element that `item` is or holds, and whether its parser has only begun it."""
    element_class = getattr(sys.modules.get("xml.etree.ElementTree"), "Element", None)
    parts = [item]
    for _ in range(_MAX_TUPLE_DEPTH if element_class else 0):
        parts = [inner for part in parts for inner in (part if type(part) is tuple else (part,))]
    for part in parts:
        if type(part) is element_class:
            return part, any(type(other) is str and other == "start" for other in parts)
    return None


def _iter_name_lists(item: Any, max_depth: int) -> Iterator[list[Any]]:
    if max_depth and isinstance(item, tuple):
        for element in item:
            if _is_name_list(element):
                yield element
            else:
                yield from _iter_name_lists(element, max_depth - 1)


def _is_name_list(value: Any) -> bool:
    """Return whether `value` is a list of strings, which is cheap to compare and can be saved."""
    return type(value) is list and all(type(element) is str for element in value)
