"""Adapters for lxml, whose elements cannot be pickled.

A root element is keyed and saved as the text of its document, and any other element as an index
in its parent. So the elements in several variables stay parts of one document.
"""

import sys
from functools import lru_cache
from operator import getitem
from types import ModuleType
from typing import Any

from lxml import etree

from nbcheckpoint.errors import UnsupportedObjectError
from nbcheckpoint.serialization import reconstructors
from nbcheckpoint.serialization.adapter import Adapter, ChangeToken, ObjectDescription, Patch
from nbcheckpoint.serialization.scopes import is_library_module

_MAX_CHILD_INDEX = 10_000  # Finding the indexes of all children takes quadratic time.


class XmlElementAdapter(Adapter):
    """An adapter for the elements of lxml, which python-docx and python-pptx subclass."""

    def describe_object(self, obj: Any) -> ObjectDescription:
        attributes = _get_attributes(obj)
        if (parent := obj.getparent()) is None:
            return ObjectDescription(attributes, (type(obj), _describe_document(obj)))
        # The token's reference makes `parent` a node, so that its document is hashed only once.
        return ObjectDescription(attributes, (parent, _find_index(obj), ChangeToken(parent)))

    def reduce_object(self, obj: Any) -> Any:
        parent = obj.getparent()
        call = _reduce_root(obj) if parent is None else (getitem, (parent, _find_index(obj)))
        if not (attributes := _get_attributes(obj)):
            return call
        return *call, attributes, None, None, reconstructors.update_attributes

    def make_patch(self, obj: Any, arguments_changed: bool) -> Patch:
        if arguments_changed:
            raise UnsupportedObjectError("a hit cannot change an XML document")
        return reconstructors.update_attributes, obj, (_get_attributes(obj),)


class XmlTreeAdapter(Adapter):
    """An adapter for `ElementTree`, which is a view of its root element."""

    def describe_object(self, obj: Any) -> ObjectDescription:
        return ObjectDescription(None, (root := obj.getroot(), ChangeToken(root)))

    def reduce_object(self, obj: Any) -> Any:
        return etree.ElementTree, (obj.getroot(),)


def _get_attributes(element: Any) -> dict[str, Any]:
    return dict(getattr(element, "__dict__", {}))


def _find_index(element: Any) -> int:
    """Return the index of `element` among the children of its parent."""
    index: int = element.getparent().index(element)
    if index >= _MAX_CHILD_INDEX:
        raise UnsupportedObjectError(f"an element follows {_MAX_CHILD_INDEX:,} or more siblings")
    return index


def _describe_document(root: Any) -> tuple[str, str | None, list[int | None]]:
    """Return the XML text, the URL and the line numbers of the document of the element `root`."""
    tree = root.getroottree()
    if tree.getroot() is not root:
        raise UnsupportedObjectError("an element was removed from its document")
    if isinstance(tree.parser, etree.XMLPullParser | etree.HTMLPullParser):
        raise UnsupportedObjectError("an element's document may still be being parsed")
    lines = [element.sourceline for element in root.iter()]
    return etree.tostring(tree, encoding="unicode"), tree.docinfo.URL, lines


def _reduce_root(root: Any) -> tuple[Any, tuple[Any, ...]]:
    """Return a call that parses the document of `root` again, after verifying its result."""
    description = text, url, lines = _describe_document(root)
    tree = root.getroottree()
    if isinstance(tree.parser, etree.HTMLParser):
        text = etree.tostring(tree, encoding="unicode", method="html")
    arguments = text, _locate_parser(tree.parser), url, lines
    copy = reconstructors.create_xml_root(*arguments)
    if _describe_document(copy) != description or _list_types(copy) != _list_types(root):
        raise UnsupportedObjectError("a document changes when it is written and parsed again")
    return reconstructors.create_xml_root, arguments


def _list_types(root: Any) -> list[type]:
    return list(map(type, root.iter()))


@lru_cache(maxsize=16)
def _locate_parser(parser: Any) -> Any:
    """Return the module and the name of a library's `parser`, which selects element classes.

    For any other parser, return its class.
    """
    for module_name, module in sys.modules.copy().items():
        if type(module) is ModuleType and is_library_module(module_name):
            for name, value in vars(module).copy().items():
                if value is parser:
                    return module_name, name
    return type(parser)


ADAPTERS: dict[str, Adapter] = {
    "lxml._Element": XmlElementAdapter(),
    "lxml._ElementTree": XmlTreeAdapter(),
    "lxml.ObjectifiedElement": Adapter(),  # It has a pickle, and indexes its siblings.
}
