import pytest

from nbcheckpoint.storage.pack import PackReader, append_to_pack, encode_record
from nbcheckpoint.storage.signing import Signer


def encode_payload(payload):
    return encode_record(b"k" * 16, b"c" * 16, (1.0, 2.0, 3.0), payload, Signer(b"secret"))


def read_payloads(reader):
    return [record.read_unverified_payload() for record in reader.read_new_records()]


@pytest.mark.parametrize("size", [1, 1000], ids=["inline", "large"])
def test_reading_is_incremental_and_skips_a_torn_record(tmp_path, size):
    path = str(tmp_path / "calls.pack")
    reader = PackReader(path)
    first, torn, last = (letter * size for letter in (b"a", b"b", b"c"))
    append_to_pack(path, encode_payload(first) + encode_payload(torn)[:-9])
    assert (read_payloads(reader), reader.gap_count) == ([first], 0)
    end_offset = append_to_pack(path, encode_payload(last))
    assert (read_payloads(reader), reader.gap_count, reader.offset) == ([last], 1, end_offset)
    assert read_payloads(reader) == []
