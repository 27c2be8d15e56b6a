import pytest

from nbcheckpoint.errors import DamagedError
from nbcheckpoint.remote import keys

DIGEST = "0" * 64


def test_file_is_split_into_segments_named_by_content():
    size = keys.SEGMENT_BYTES + 1
    entry = (size, f"sha256:{DIGEST}")
    segments = dict(keys.iter_segments(entry))
    last_name = f"sha256-{DIGEST}-{size}.1"
    assert segments == {f"sha256-{DIGEST}-{size}.0": keys.SEGMENT_BYTES, last_name: 1}
    assert keys.has_all_segments(entry, segments)
    assert not keys.has_all_segments(entry, segments | {last_name: 0})


@pytest.mark.parametrize("entry", [(1, "../escaped"), (-1, f"sha256:{DIGEST}")])
def test_invalid_file_entry_is_rejected(entry):
    with pytest.raises(DamagedError, match="malformed"):
        list(keys.iter_segments(entry))


def test_series_pattern_rejects_path_traversal():
    assert keys.match_names(keys.SERIES_PATTERN, ["x-1", "..", "a/b", "..\\a", ""]) == {"x-1"}


def test_least_epoch_is_used():
    assert keys.get_epoch({"b" * 16 + ".epoch": 0, "a" * 16 + ".epoch": 0}) == "a" * 16 + ".epoch"
    assert keys.get_epoch({"1.invalidated": 0}) == ""
