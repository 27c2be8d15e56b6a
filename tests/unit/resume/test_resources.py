import csv
import gzip
import io
import sqlite3
import sys
from contextlib import closing
from types import SimpleNamespace

import pytest

from nbcheckpoint.errors import UnsupportedObjectError
from nbcheckpoint.resume.resources import (
    capture_resources,
    estimate_save_seconds,
    has_pending_backward,
    is_in_transaction,
    is_nan,
    is_open_file,
    is_read_only_stream,
    restore_resource,
)
from nbcheckpoint.resume.state import OpenFileState, StatelessObjectState


def test_open_file_is_flushed_and_restored_to_its_offset(tmp_path):
    path = tmp_path / "log"
    with open(path, "w") as file:
        file.write("abc")
        states = capture_resources({"file": file, "items": [1]}, repr)
        assert path.read_text() == "abc"
    assert states == {"file": OpenFileState(str(path), 3, True)}
    with open(path, "r+") as file:
        restore_resource("file", file, states["file"], repr)
        assert file.tell() == 3


@pytest.mark.parametrize("state", [OpenFileState("log", 0, True), StatelessObjectState("2")])
def test_different_recreated_value_is_rejected(state):
    with pytest.raises(UnsupportedObjectError, match="`x` had a different value"):
        restore_resource("x", 1, state, repr)


def test_writer_is_recreatable_only_if_a_variable_holds_its_file(tmp_path):
    with open(tmp_path / "rows.csv", "w") as file:
        writer = csv.writer(file)
        assert not capture_resources({"writer": writer}, repr)
        assert "writer" in capture_resources({"writer": writer, "file": file}, repr)


def test_compressed_stream_is_not_a_plain_file():
    with gzip.open(io.BytesIO(gzip.compress(b"a"))) as stream:
        assert (is_open_file(stream), is_read_only_stream(stream)) == (False, True)
    assert not is_read_only_stream(stream)


def test_transaction_lasts_until_the_commit():
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.execute("begin")
        assert is_in_transaction(connection)
        connection.commit()
        assert not is_in_transaction(connection)


def test_only_scalars_count_as_nan():
    assert [is_nan(value) for value in (float("nan"), 1.0, [float("nan")])] == [True, False, False]


def test_save_estimate_grows_with_the_size():
    assert estimate_save_seconds([[0] * 3000, "text"]) == pytest.approx(0.001)


def test_pending_backward_is_found_in_the_attributes_of_an_object():
    import torch

    weight = torch.ones(2, requires_grad=True)
    distribution = torch.distributions.Categorical(logits=weight * 2)
    assert has_pending_backward(distribution)
    distribution.log_prob(torch.tensor(0)).backward()
    assert not has_pending_backward(distribution)


class LineWriter:
    """The attributes of a `jsonlines.Writer`."""

    def __init__(self, file, owns_file):
        self._fp, self._should_close_fp = file, owns_file


def test_jsonlines_writer_continues_at_the_offset_of_its_file(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "jsonlines", SimpleNamespace(Writer=LineWriter))
    path = tmp_path / "rows.jsonl"
    with open(path, "w") as file:
        file.write("1\n")
        assert not capture_resources({"writer": LineWriter(file, owns_file=False)}, repr)
        states = capture_resources({"writer": LineWriter(file, owns_file=True)}, repr)
        assert path.read_text() == "1\n"
    with open(path, "r+") as file:
        restore_resource("writer", LineWriter(file, owns_file=True), states["writer"], repr)
        file.write("2\n")
    assert path.read_text() == "1\n2\n"
