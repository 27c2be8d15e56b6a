"""The reconstructor for the documents of lxml."""

from importlib import import_module
from typing import Any

from lxml import etree

from nbcheckpoint.serialization.pickle_names import reconstructor


@reconstructor
def create_xml_root(text: str, parser_source: Any, url: str | None, lines: list[int | None]) -> Any:
    """Parse the document `text` from `url`, and return its root element.

    Args:
        parser_source: The module and the name of the parser, or its class.
        lines: The `sourceline` of each element, in document order.
    """
    if type(parser_source) is tuple:
        parser = getattr(import_module(parser_source[0]), parser_source[1])
    else:
        parser = parser_source()
    root = etree.fromstring(text, parser, base_url=url)
    for element, line in zip(root.iter(), lines, strict=False):
        if element.sourceline != line:
            element.sourceline = line or 0
    return root
