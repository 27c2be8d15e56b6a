"""Adapters for lxml, and for the libraries that subclass its elements."""

import io

import docx
import pytest
from lxml import etree, html

from nbcheckpoint.errors import UnsupportedObjectError
from tests.unit.serialization.samples import (
    build_graph,
    compute_fingerprint,
    dump_value,
    repeat_mutations,
    round_trip,
)

XML = "<!--title--><a xmlns:n='urn:n'>\n<n:b k='1'>é</n:b>tail<c/><?target text?></a>"
HTML = "<!DOCTYPE html><html><body>\n<p @click='f' hidden>é<br>b</p><script>1<2</script></body>"


@pytest.mark.parametrize(("library", "text"), [(etree, XML), (html, HTML)], ids=["XML", "HTML"])
def test_elements_stay_parts_of_their_document(library, text):
    root = library.fromstring(text, base_url="page")
    root[0].append(root.makeelement("new"))
    value = [root[0][0], root.getroottree(), root]
    element, tree, restored_root = restored = round_trip(value)
    assert element.getparent().getparent() is tree.getroot() is restored_root
    assert (type(element), element.sourceline) == (type(value[0]), value[0].sourceline)
    assert library.tostring(tree) == library.tostring(value[1])
    assert compute_fingerprint(restored) == compute_fingerprint(value)


def test_fingerprint_covers_the_position_and_the_rest_of_the_document():
    first, second = (etree.fromstring(f"<a k='{key}'><b/><b/></a>") for key in "12")
    assert len(set(map(compute_fingerprint, [*first, *second]))) == 4


def test_change_of_a_document_is_not_patched():
    first, second = (etree.fromstring(XML)[0] for _ in range(2))
    with pytest.raises(UnsupportedObjectError, match="cannot change an XML document"):
        repeat_mutations(lambda element: element.getnext().set("k", "2"), first, second)


def test_document_that_parsing_would_change_is_not_saved():
    root = html.fromstring("<p>a</p>")
    root.append(root.makeelement("p"))
    with pytest.raises(UnsupportedObjectError, match="parsed again"):
        dump_value(root)


def test_element_of_an_incremental_parser_is_unreadable():
    _, element = next(etree.iterparse(io.BytesIO(b"<a><b/></a>")))
    assert "being parsed" in build_graph(element).unreadable_reason.message


def test_paragraph_stays_part_of_its_word_document():
    original = docx.Document()
    document, paragraph = round_trip([original, original.add_paragraph("a")])
    paragraph.add_run("b")
    document.save(file := io.BytesIO())
    assert [item.text for item in docx.Document(file).paragraphs] == ["ab"]
