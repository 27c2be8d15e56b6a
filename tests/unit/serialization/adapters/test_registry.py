"""Selecting an adapter by class."""

import collections

import numpy as np

from nbcheckpoint.serialization.adapter import Adapter
from nbcheckpoint.serialization.adapters.numpy import ArrayAdapter, MaskedArrayAdapter
from nbcheckpoint.serialization.adapters.registry import get_adapter
from nbcheckpoint.serialization.adapters.resources import ClosableHandleAdapter


def test_class_without_an_entry_has_the_default_adapter():
    assert type(get_adapter(collections.UserDict)) is Adapter


def test_nearest_base_class_decides():
    assert type(get_adapter(type("Masked", (np.ma.MaskedArray,), {}))) is MaskedArrayAdapter
    assert type(get_adapter(np.recarray)) is ArrayAdapter


def test_common_table_applies_to_a_library_with_its_own_module():
    assert type(get_adapter(np.lib.npyio.NpzFile)) is ClosableHandleAdapter


def test_key_includes_the_package():
    assert type(get_adapter(type("ndarray", (), {}))) is Adapter
