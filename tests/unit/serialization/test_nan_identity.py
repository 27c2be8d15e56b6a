import math
import pickle

import numpy as np
import pandas as pd

from nbcheckpoint.serialization.loader import load_object
from nbcheckpoint.serialization.pickler import PicklerOptions, dump_object
from nbcheckpoint.serialization.rebuild import DefinitionResolver
from nbcheckpoint.serialization.secrets import SecretRegistry
from tests.unit.serialization.samples import compute_fingerprint, round_trip


def dump_chunks(value, node_table=()):
    options = PicklerOptions({}, set(), node_table=list(node_table), is_inline=True)
    return dump_object(value, options, SecretRegistry({})).chunks


def test_plain_pickle_loads_the_same_objects():
    shared = [1]
    value = [
        shared,
        np.nan,
        math.nan,
        float("nan"),
        {np.nan: 1},
        pd.Series(["a", np.nan], dtype=object),
        shared,
    ]
    first, numpy_nan, math_nan, other, mapping, series, last = pickle.loads(
        b"".join(dump_chunks(value))
    )
    assert numpy_nan is np.nan
    assert math_nan is math.nan
    assert math.isnan(other)
    assert other not in (np.nan, math.nan)
    assert mapping[np.nan] == 1
    assert series[1] is np.nan
    assert first is last


def test_references_in_many_frames():
    chunks = dump_chunks([np.nan] * 100_000)
    assert len(chunks) > 10
    assert pickle.loads(b"".join(chunks)).count(np.nan) == 100_000


def test_references_to_live_inputs_are_kept():
    node_table = [[1], [2]]
    chunks = dump_chunks([node_table[1], np.nan], node_table)
    definitions = DefinitionResolver({}.get, {}.get)
    node, nan = load_object(chunks, [], node_table, definitions, str)
    assert node is node_table[1]
    assert nan is np.nan


def test_fingerprint_tells_the_shared_nans_from_others():
    for create_value in (list, lambda items: np.array(items, object)):
        values = [create_value([1, nan]) for nan in (np.nan, math.nan, float("nan"))]
        fingerprints = list(map(compute_fingerprint, values))
        assert len(set(fingerprints)) == 3
        assert list(map(compute_fingerprint, round_trip(values))) == fingerprints


def test_fingerprint_tells_the_shared_nans_from_others_in_a_long_list():
    values = [[0.5] * 5000 + [nan] for nan in (np.nan, math.nan, float("nan"))]
    assert len(set(map(compute_fingerprint, values))) == 3
