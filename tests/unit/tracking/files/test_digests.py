import os
from pathlib import Path

import pytest
import xxhash

from nbcheckpoint.tracking.files.digests import GlobPattern, GlobSyntax
from nbcheckpoint.tracking.inputs import InputKey, parse_inputs


@pytest.mark.parametrize("size", [0, 10, (1 << 20) + 1])
def test_digest_covers_the_contents(digests, size):
    Path("a").write_bytes(data := os.urandom(size))
    assert digests.compute_file_digest("a") == xxhash.xxh3_128_hexdigest(data)
    assert digests.compute_range_digest("a", 2, 5) == xxhash.xxh3_128_hexdigest(data[2:5])


def test_paths_that_are_not_regular_files(digests):
    Path("a.db-wal").touch()
    paths = ["absent", "a.db-wal", "nul\0", "."]
    assert list(map(digests.compute_file_digest, paths)) == [
        "missing",
        "missing",
        "missing",
        "folder",
    ]


def test_listing_excludes_the_store_and_caches(digests, store):
    for directory in (store.root, Path("__pycache__"), Path("data")):
        directory.mkdir()
    assert digests.list_entries(".") == ["data/"]
    assert digests.list_entries("absent") is None


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ("glob:g data/*", ["data/a", "data/sub"]),
        ("glob:G data/*", ["data/.hidden", "data/a", "data/sub"]),
        ("glob:r **/b", ["data/sub/b"]),
        ('glob:p ["data", "**/b"]', ["data/sub/b"]),
    ],
)
def test_glob_syntaxes(digests, label, expected):
    Path("data/sub").mkdir(parents=True)
    for path in ("data/a", "data/.hidden", "data/sub/b"):
        Path(path).touch()
    pattern = GlobPattern.from_key(InputKey.parse(label))
    assert pattern.to_key().label == label
    assert sorted(digests.list_matches(pattern)) == expected


def test_prepended_directory_is_escaped():
    assert GlobPattern(GlobSyntax.PLAIN, "*").prepend_directory("a[1]").path == "a[[]1]/*"


def test_signature_of_a_growing_file_is_not_selected(digests):
    digests.stat_signatures = dict.fromkeys(["read", "growing", "unused"], "signature")
    inputs = parse_inputs({"file:read": "1", "file:growing": "1", "wrote:growing": ""})
    assert digests.select_stat_signatures(inputs) == {"read": "signature"}
