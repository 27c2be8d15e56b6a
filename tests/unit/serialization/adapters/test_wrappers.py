"""Objects through which code reads or changes another object: proxies, streams and handles."""

import argparse
import csv
import io
import ssl
import tempfile
import threading
import weakref
from types import MappingProxyType

import ipywidgets
import pytest
import requests

from nbcheckpoint.errors import UnsupportedObjectError
from tests.unit.serialization.samples import (
    build_graph,
    compute_fingerprint,
    repeat_mutations,
    round_trip,
)


class Node:
    size = 1


def test_weak_proxy_keeps_its_target():
    node = Node()
    restored_node, proxy = round_trip([node, weakref.proxy(node)])
    restored_node.size = 2
    assert (type(proxy), proxy.size) == (weakref.ProxyType, 2)


def test_dead_weak_proxy_stays_dead():
    with pytest.raises(ReferenceError):
        bool(round_trip(weakref.proxy(Node())))


def test_mapping_proxy_keeps_its_dict():
    mapping = {"a": 1}
    restored_mapping, proxy = round_trip([mapping, MappingProxyType(mapping)])
    restored_mapping["a"] = 2
    assert proxy["a"] == 2


def test_text_stream_in_memory_is_keyed_by_content_and_position():
    stream, other = (io.TextIOWrapper(io.BytesIO(data)) for data in (b"a\nb\n", b"c\n"))
    fingerprint = compute_fingerprint(stream)
    assert fingerprint != compute_fingerprint(other)
    stream.readline()
    assert compute_fingerprint(stream) != fingerprint


def test_temporary_file_and_unstarted_thread_cannot_be_read():
    with tempfile.TemporaryFile() as file:
        assert "no path" in build_graph(file).unreadable_reason.message
    assert "not been started" in build_graph(threading.Thread()).unreadable_reason.message


def test_dict_writer_is_keyed_by_its_columns():
    first, second = (csv.DictWriter(io.StringIO(), list(names)) for names in ("ab", "ba"))
    assert compute_fingerprint(first) != compute_fingerprint(second)


@pytest.mark.parametrize(
    ("create_handle", "mutate"),
    [
        (requests.Session, lambda session: session.mount("ftp://", session.adapters["http://"])),
        (requests.Session, lambda session: session.proxies.update(http="http://127.0.0.1:9")),
        (
            lambda: ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            lambda context: setattr(context, "check_hostname", False),
        ),
        (ipywidgets.Button, lambda button: button.on_click(lambda _: None)),
    ],
)
def test_change_of_a_handle_that_a_hit_cannot_repeat_is_detected(create_handle, mutate):
    graph = build_graph(handle := create_handle())
    mutate(handle)
    (mutation,) = graph.find_mutations()
    with pytest.raises(UnsupportedObjectError, match="a hit cannot change"):
        mutation.make_patch()


@pytest.mark.parametrize("cls", [Node, argparse.Namespace])
def test_instance_dict_keeps_its_identity(cls):
    instance = cls()
    instance.size = 1
    attributes, restored = round_trip([vars(instance), instance])
    assert vars(restored) is attributes == {"size": 1}


def test_restored_parser_suppresses_defaults():
    parser = argparse.ArgumentParser()
    parser.add_argument("--rate", default=argparse.SUPPRESS)
    assert vars(round_trip(parser).parse_args([])) == {}


def create_form():
    dropdown, label, changes = ipywidgets.Dropdown(), ipywidgets.Label(), []
    ipywidgets.dlink((dropdown, "value"), (label, "value"), str)
    dropdown.observe(lambda change: changes.append(change["new"]), "value")
    return dropdown, label, changes


def test_patch_sets_a_widget_and_repeats_the_effects_of_its_observers_once():
    def select_option(dropdown):
        dropdown.options = ["a", "b"]
        dropdown.value = "b"

    (original, _, expected_changes), (dropdown, label, changes) = create_form(), create_form()
    repeat_mutations(select_option, original, dropdown)
    assert (dropdown.index, dropdown.value, label.value) == (1, "b", "b")
    assert changes == expected_changes
    dropdown.index = 0
    assert label.value == "a"


def test_patch_does_not_store_the_text_of_a_password_widget():
    original, target = (ipywidgets.Password("plain words") for _ in range(2))
    with pytest.raises(UnsupportedObjectError, match="a password is never stored"):
        repeat_mutations(lambda widget: setattr(widget, "disabled", True), original, target)
