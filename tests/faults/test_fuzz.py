"""Fuzz tests of the readers of manifests and packs."""

import hashlib
import itertools
import json
from contextlib import suppress

import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

from nbcheckpoint.errors import CheckpointError, DamagedError, NewerFormatError, UntrustedError
from nbcheckpoint.management import commands
from nbcheckpoint.storage import call_index, manifest, pack
from nbcheckpoint.storage.signing import Signer
from nbcheckpoint.storage.store import Store
from tests.faults import scenarios
from tests.faults.scenario_runner import IS_THOROUGH

SIGNER = Signer(b"secret")
INVALID_VALUES = [
    *(None, True, -1, 0, 2**70, 10**400, float("nan"), float("inf")),
    *("", "../../x", "/etc", "\ud800\0", "start", "step", "autosave", "|O"),
    *([], [None], [[]], [2**40, 2**40], {}, {"": None}),
]
_SPLICES = st.lists(
    st.tuples(st.floats(0, 1), st.integers(0, 40), st.binary(max_size=8)), min_size=1, max_size=3
)
FUZZ_SETTINGS = settings(
    max_examples=5000 if IS_THOROUGH else 200, derandomize=True, deadline=None, database=None
)


def apply_splices(data, splices):
    for fraction, removed_count, inserted in splices:
        offset = int(fraction * len(data))
        data = data[:offset] + inserted + data[offset + removed_count :]
    return data


def iter_key_paths(value, path=()):
    """Yield the sequence of keys that leads to each part of a JSON value."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(min(2, len(value))):
            yield (*path, key)
            yield from iter_key_paths(value[key], (*path, key))


def replace_value(fields, key_path, value):
    if not key_path:
        return value
    copy = fields.copy()
    copy[key_path[0]] = replace_value(fields[key_path[0]], key_path[1:], value)
    return copy


def encode_untrusted_manifest(fields):
    """Encode a manifest as an untrusted signer could: with a valid checksum and an unknown key."""
    body = json.dumps(fields | {"signer": "0" * 16}).encode()[1:]
    head = f'{{"sha256": "{hashlib.sha256(body).hexdigest()}", "signature": "{"0" * 64}",\n'
    return head.encode() + body


@pytest.fixture(params=["result", "snapshot"])
def manifest_path(request, environment):
    """The path of a real manifest."""
    if request.param == "result":
        scenarios.save_results(environment, 1)
    else:
        scenarios.Snapshots().prepare_store(environment)
    return max(environment.root.rglob(manifest.MANIFEST_FILENAME))


def test_modified_manifest_is_rejected_or_equal(manifest_path):
    original = manifest_path.read_bytes()

    @FUZZ_SETTINGS
    @given(_SPLICES)
    def check_reader(splices):
        with suppress(DamagedError, NewerFormatError):
            decoded = manifest.decode_manifest(apply_splices(original, splices))
            assert decoded.manifest == manifest.decode_manifest(original).manifest

    check_reader()


def test_invalid_field_of_untrusted_manifest_crashes_no_command(
    manifest_path, environment, monkeypatch, record_property
):
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(environment.root / "machine1" / "jupyter"))
    fields = json.loads(manifest_path.read_bytes())
    del fields["sha256"], fields["signature"]
    cases = [(key_path, value) for key_path in iter_key_paths(fields) for value in INVALID_VALUES]
    cases = cases[:: 1 if IS_THOROUGH else 13]
    directory = environment.root / "machine1"
    failures = []
    accepted_count = 0
    for number, (key_path, value) in enumerate(cases):
        # A manifest is read again only if its size or times differ.
        manifest_path.write_bytes(
            encode_untrusted_manifest(replace_value(fields, key_path, value) | {"-": "-" * number})
        )
        accepted_count += bool(
            Store.for_directory(directory).list_versions(manifest_path.parts[-3])[0].summary.key
        )
        for command in ("list", f"show {manifest_path.parts[-3]}", "clean --dry-run", "check"):
            try:
                commands.run_command(
                    command.split(), commands.CommandContext(directory), "nbcheckpoint"
                )
            except CheckpointError:
                pass
            except Exception as error:
                failures.append(f"{command} with {key_path} = {value!r:.30}: {error!r:.100}")
        for mark in manifest_path.parents[1].glob("*.damaged"):
            mark.unlink()
    record_property("manifests", len(cases))
    assert not failures, "\n".join(failures)
    assert 0 < accepted_count < len(cases)


def test_modified_pack_yields_exactly_its_intact_records(tmp_path):
    calls = call_index.CallIndex(str(tmp_path))
    metrics = 1.0, 2.0, 3.0
    payloads = {bytes([n]) * 16: bytes([n]) * size for n, size in enumerate([0, 9, 400, 5, 999], 1)}
    records = {
        key: pack.encode_record(key, b"c" * 16, metrics, payload, SIGNER)
        for key, payload in payloads.items()
    }

    @FUZZ_SETTINGS
    @given(_SPLICES)
    def check_reader(splices):
        data = apply_splices(b"".join(records.values()), splices)
        actual = {}
        (tmp_path / "x.pack").write_bytes(data)
        for record in pack.PackReader(str(tmp_path / "x.pack")).read_new_records():
            with suppress(DamagedError):
                actual[record.key] = calls.read_payload(record, [SIGNER])
        assert actual == {key: payloads[key] for key, record in records.items() if record in data}

    check_reader()


def test_modified_record_with_valid_checksum_is_rejected(tmp_path):
    original = pack.encode_record(b"k" * 16, b"c" * 16, (1.0, 2.0, 3.0), b"payload", SIGNER)
    body, signature = pack.parse_record("", 0, original).read_signed()
    (pack_path := tmp_path / call_index.CALLS_DIRECTORY / "x.pack").parent.mkdir()
    listed_count = 0
    for offset, byte in itertools.product(range(len(body)), (b"\x7f", b"\xff")):
        forged = body[:offset] + byte + body[offset + 1 :] + signature
        pack_path.write_bytes(forged + xxhash.xxh3_64_digest(forged))
        calls = call_index.CallIndex(str(tmp_path))
        assert all(0 <= total < 1e11 for total in calls.compute_totals())
        for record in calls.iter_records():
            listed_count += 1
            with pytest.raises((DamagedError, UntrustedError)):
                calls.read_payload(record, [SIGNER])
    assert listed_count > len(body)
