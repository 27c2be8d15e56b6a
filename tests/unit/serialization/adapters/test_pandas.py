"""Adapters for pandas."""

import numpy as np
import pandas as pd
import pytest

from tests.unit.serialization.samples import compute_fingerprint, repeat_mutations, round_trip


def create_rows(variant):
    return list(pd.DataFrame({f"column_{variant}": [1]}).itertuples())


def create_business_days(variant):
    return pd.bdate_range("2020-01-06", periods=2, freq="C", holidays=[f"2020-01-1{variant}"])


FACTORIES = {
    "rows": create_rows,
    "holidays": create_business_days,
    "strings": lambda variant: pd.Series(["a", str(variant)]),
    "unused category": lambda variant: pd.Series(pd.Categorical([0], [0, variant])),
    "nullable integers": lambda variant: pd.Series([variant, None], dtype="Int64"),
    "intervals": lambda variant: pd.Series([pd.Interval(0, variant)]),
    "time zone": lambda variant: pd.date_range("2020", periods=1, tz=f"Etc/GMT+{variant}"),
    "index level": lambda variant: pd.MultiIndex.from_tuples([("a", variant)]),
    "name": lambda variant: pd.Series([1], name=variant),
}


@pytest.mark.parametrize("create_value", FACTORIES.values(), ids=FACTORIES)
def test_fingerprint_covers_data_and_metadata_and_is_preserved_by_a_round_trip(create_value):
    first, same, other = (compute_fingerprint(create_value(variant)) for variant in (3, 3, 4))
    assert first == same != other
    assert compute_fingerprint(round_trip(create_value(3))) == first


def test_fingerprint_is_independent_of_the_block_layout():
    one_block = pd.DataFrame(np.array([[1, 2], [3, 4]]), columns=["a", "b"])
    two_blocks = pd.DataFrame({"a": [1, 3]}).assign(b=[2, 4])
    assert (one_block._mgr.nblocks, two_blocks._mgr.nblocks) == (1, 2)
    assert compute_fingerprint(one_block) == compute_fingerprint(two_blocks)


def test_restored_frames_share_no_memory():
    frame = pd.DataFrame({"a": [1, 2]})
    first, second = round_trip([frame, frame.copy(deep=False)])
    first.loc[0, "a"] = 9
    assert second["a"].tolist() == [1, 2]


def test_patch_repeats_changes_to_values_columns_and_attrs():
    def mutate_frame(frame):
        frame.loc[0, "a"] = 9
        frame["b"] = "text"
        frame.attrs["unit"] = "m"

    original, target = (pd.DataFrame({"a": [1, 2]}) for _ in range(2))
    repeat_mutations(mutate_frame, original, target)
    assert target.to_dict("list") == {"a": [9, 2], "b": ["text", "text"]}
    assert target.attrs == {"unit": "m"}


def test_string_dtype_keeps_its_nan_without_a_second_pass(monkeypatch):
    monkeypatch.delattr("nbcheckpoint.serialization.pickler._dump_with_shared_nans")
    restored = round_trip(pd.DataFrame({"word": ["a", None]}))
    assert restored.columns.dtype.na_value is restored["word"][1] is np.nan
