"""The default adapter and the general-purpose adapters."""

import argparse
import os

import numpy as np
import pytest
import xxhash

from nbcheckpoint.errors import UnsupportedObjectError
from nbcheckpoint.serialization.adapter import (
    Adapter,
    CacheAttributesAdapter,
    HandleAdapter,
    HashingFile,
    UnkeyedAttributesAdapter,
    apply_patches,
    make_portable_path,
)
from nbcheckpoint.serialization.adapters.registry import get_adapter
from tests.unit.serialization.samples import Slotted


def test_description_is_independent_of_attribute_order():
    state = Adapter().describe_object(argparse.Namespace(b=1, a=2)).state[0]
    assert list(state.items()) == [("a", 2), ("b", 1)]


@pytest.mark.parametrize("adapter", [CacheAttributesAdapter("b"), UnkeyedAttributesAdapter("b")])
def test_description_omits_declared_attributes(adapter):
    assert adapter.describe_object(argparse.Namespace(a=1, b=2)).state[0] == {"a": 1}


@pytest.mark.parametrize("arguments_changed", [False, True])
def test_patch_sets_and_deletes_attributes(arguments_changed):
    function, _, arguments = Adapter().make_patch(argparse.Namespace(a=2), arguments_changed)
    target = argparse.Namespace(a=1, b=1)
    apply_patches([(function, target, arguments)])
    assert vars(target) == {"a": 2}


def test_patch_sets_and_clears_slots():
    function, _, arguments = Adapter().make_patch(Slotted(a=2), arguments_changed=False)
    function(target := Slotted(b=1), *arguments)
    assert (target.a, hasattr(target, "b")) == (2, False)


def test_changed_arguments_of_a_slotted_object_cannot_be_patched():
    with pytest.raises(UnsupportedObjectError, match="a Slotted cannot be changed in place"):
        Adapter().make_patch(Slotted(), arguments_changed=True)


def test_restore_patch_is_unaffected_by_later_mutations():
    array = np.arange(3)
    patch = get_adapter(np.ndarray).make_restore_patch(array)
    array[:] = 9
    apply_patches([patch])
    assert array.tolist() == [0, 1, 2]


def test_handle_is_keyed_only_while_it_is_open():
    adapter = HandleAdapter(len, is_closed=lambda items: not items, is_stateless=True)
    assert adapter.describe_object([0]).state == (list, 1)
    assert adapter.describe_object([]).state == (list, None)
    assert (adapter.is_stateless([0]), adapter.is_stateless([])) == (True, False)
    with pytest.raises(UnsupportedObjectError, match="a list cannot be serialized"):
        adapter.reduce_object([])


def test_hashing_file_hashes_all_writes():
    file = HashingFile()
    assert (file.write(b"a"), file.write(np.zeros(2, np.int16))) == (1, 4)
    assert file.digest() == xxhash.xxh3_128_digest(b"a" + bytes(4))


def test_only_a_path_inside_the_working_directory_becomes_relative():
    assert make_portable_path(os.path.abspath("data.csv")) == "data.csv"
    assert make_portable_path(os.getcwd() + "2") == os.getcwd() + "2"
