import dataclasses
import json

import pytest

from nbcheckpoint.errors import DamagedError, NewerFormatError
from nbcheckpoint.storage import manifest as manifest_module
from nbcheckpoint.storage.manifest import (
    CheckpointKind,
    EncodedVariables,
    Manifest,
    decode_manifest,
    encode_manifest,
)
from nbcheckpoint.storage.signing import Signer

SIGNER = Signer(b"secret")
RENAMED_FIELDS = {
    "created_at": "created",
    "run_id": "run",
    "writer_process": "writer",
    "signer_key_id": "signer",
    "uncacheable_reason": "never_hits",
    "untracked_resources": "used",
    "ignored_inputs": "ignored",
    "stat_signatures": "stamps",
    "required_checkpoints": "needs",
}


def test_each_field_has_its_stored_name_in_both_directions():
    names = [field.name for field in dataclasses.fields(Manifest)]
    values = {name: name for name in names} | {"kind": CheckpointKind.STEP}
    stored = {RENAMED_FIELDS.get(name, name): value for name, value in values.items()}
    assert Manifest(**values).to_json() == stored
    assert Manifest.from_json(stored) == Manifest(**values)


def test_a_new_manifest_is_plain_json_of_format_4():
    variable = {"name": "x", "type": "int", "shape": None, "bytes": 8, "preview": "1"}
    variables = EncodedVariables([(variable, json.dumps(variable))])
    manifest = Manifest("demo", "key", CheckpointKind.VALUES, variables=variables)
    data = encode_manifest(manifest, SIGNER)
    assert (json.loads(data)["format"], json.loads(data)["kind"]) == (4, "values")
    decoded = decode_manifest(data).manifest
    assert decoded == dataclasses.replace(manifest, signer_key_id=SIGNER.key_id)
    assert decoded.kind is CheckpointKind.VALUES


def test_a_newer_format_is_not_reported_as_corrupt(monkeypatch):
    with monkeypatch.context() as newer_release:
        newer_release.setattr(manifest_module, "FORMAT_VERSION", 5)
        data = encode_manifest(Manifest("demo", "key", "new kind"), SIGNER)
    with pytest.raises(NewerFormatError, match="format 5"):
        decode_manifest(data)


def test_every_flipped_bit_is_detected():
    original = encode_manifest(Manifest("demo", "key"), SIGNER)
    for offset in range(len(original)):
        data = bytearray(original)
        data[offset] ^= 1
        try:
            signed = decode_manifest(bytes(data))
        except DamagedError, NewerFormatError:
            continue
        assert signed.signature != SIGNER.sign(signed.sha256.encode())


@pytest.mark.parametrize("name", ["../x", "/etc/x", "a/../../x", "C:x", "a\\b"])
def test_a_file_name_cannot_leave_the_checkpoint(name):
    data = encode_manifest(Manifest("demo", "key", files={name: (1, "")}), SIGNER)
    with pytest.raises(DamagedError):
        decode_manifest(data)


@pytest.mark.parametrize(
    "fields", [{"kind": "other"}, {"kind": []}, {"seconds": "1"}, {"run_id": "../x"}]
)
def test_a_malformed_field_is_rejected(fields):
    with pytest.raises(DamagedError):
        decode_manifest(encode_manifest(Manifest("demo", "key", **fields), SIGNER))
