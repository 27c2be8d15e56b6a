"""JSON descriptions of rows and versions."""

import json

import pytest

from nbcheckpoint.management import listing
from nbcheckpoint.storage.checkpoint import OUTPUTS_FILENAME
from nbcheckpoint.storage.manifest import CheckpointKind, CheckpointStatus
from tests.unit.storage.factories import POSITION, open_store, save_snapshot

from .helpers import get_scope, save_version


def describe_only_row():
    (row,) = listing.describe_panel_rows(open_store(), get_scope().select_rows())
    return json.loads(json.dumps(row))


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (CheckpointKind.CELL, ["restore", "invalidate", "adopt", "pin"]),
        (CheckpointKind.VALUES, ["restore", "invalidate", "pin"]),
        (CheckpointKind.STEP, ["invalidate", "pin", "adopt"]),
    ],
)
def test_actions_depend_on_the_kind(kind, expected):
    save_version("fit", kind=kind)
    row = describe_only_row()
    assert row["verbs"] == expected
    assert ("calls" in row) == (kind is CheckpointKind.STEP)


@pytest.mark.parametrize(
    ("status", "expected"),
    [
        (CheckpointStatus.RUNNING, ["pause", "restore"]),
        (CheckpointStatus.FAILED, ["restore", "invalidate", "adopt", "resume", "pin"]),
    ],
)
def test_actions_depend_on_the_run_status(status, expected):
    save_snapshot("fit", "a" * 10, 1, status)
    row = describe_only_row()
    assert (row["status"], row["position"], row["verbs"]) == (status, POSITION, expected)


def test_panel_row_shows_pins_and_a_pending_adoption(run_cli):
    save_version("fit")
    run_cli("pin fit")
    run_cli("adopt fit")
    row = describe_only_row()
    assert (row["pin_count"], row["verbs"][-2:]) == (1, ["unpin", "undo-adopt"])


def test_contents_list_the_other_versions():
    older = save_version("fit", reason="it is new")
    save_version("fit", reason="`rate` changed")
    contents = listing.describe_row_contents(get_scope().store, get_scope().select_rows()[0])
    assert contents["reason"] == "`rate` changed"
    assert [(version["id"], version["reason"]) for version in contents["versions"]] == [
        (older.id, "it is new")
    ]


@pytest.mark.parametrize(
    ("outputs", "expected"),
    [
        (
            [{"data": {"image/svg+xml": "<a>"}}, {"data": {"image/png": "AA=="}}],
            "data:image/png;base64,AA==",
        ),
        ([{"data": {"image/svg+xml": ["<a", '">']}}], "data:image/svg+xml,%3Ca%22%3E"),
        ([{"text": "no image"}], ""),
        ([{"data": {"image/png": 1}}], ""),
    ],
)
def test_figure_is_the_last_image(outputs, expected):
    checkpoint = save_version("plot", files={OUTPUTS_FILENAME: [json.dumps(outputs).encode()]})
    assert listing.read_figure_url(checkpoint) == expected
