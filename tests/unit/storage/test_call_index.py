import pytest

from nbcheckpoint.errors import DamagedError, UntrustedError
from nbcheckpoint.storage.call_index import CallContext, CallIndex
from nbcheckpoint.storage.manifest import CheckpointKind, Manifest
from nbcheckpoint.storage.pack import encode_record
from nbcheckpoint.storage.signing import Signer


def test_context_fields_keep_their_stored_names_and_order():
    manifest = Manifest("f", "key", untracked_resources=["network"], ignored_inputs=["env:X"])
    fields = CallContext(manifest, ["values.json"]).to_json()
    assert " ".join(fields) == "name version used inputs ignored stamps state files"
    context = CallContext.from_json(fields)
    assert (context.to_json(), context.manifest.kind) == (fields, CheckpointKind.CALL)
    with pytest.raises(ValueError, match="unknown context fields"):
        CallContext.from_json(fields | {"new": 1})


def test_a_foreign_record_is_untrusted_until_countersigned(tmp_path):
    own_signer = Signer(b"own")
    (tmp_path / "calls").mkdir()
    encoded = encode_record(b"k" * 16, b"c" * 16, (1.0, 2.0, 3.0), b"payload", Signer(b"other"))
    CallIndex(str(tmp_path)).append_records("other.pack", [encoded])
    index = CallIndex(str(tmp_path))
    (record,) = index.iter_records()
    with pytest.raises(UntrustedError):
        index.read_payload(record, [own_signer])
    index.countersign([record], own_signer)
    assert index.read_payload(record, [own_signer]) == b"payload"
    assert index.compute_totals()[:3] == (1, 2.0, 3.0)
    with pytest.raises(DamagedError, match="context is missing"):
        index.get_context(record.context_id)
