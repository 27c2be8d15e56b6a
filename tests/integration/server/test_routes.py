"""The REST routes of a real server, with no browser."""

import base64
import json
import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import httpx
import lab_server
import pytest
from lab_server import write_notebook, write_settings
from waiting import wait_until

from nbcheckpoint.storage import adoption, catalog
from nbcheckpoint.storage.checkpoint import OUTPUTS_FILENAME
from nbcheckpoint.storage.manifest import CheckpointKind

ACTION_NAMES = ["invalidate", "undo", "pause", "adopt", "undo-adopt", "pin", "unpin"]
ROW_ROUTES = [("GET", "show"), *(("POST", route) for route in ACTION_NAMES)]
TOOLBAR_ROUTES = [
    (method, route) for method in ("GET", "POST") for route in ("clean", "autosave", "autocache")
]
ROUTES = [("GET", "list"), *ROW_ROUTES, *TOOLBAR_ROUTES]
REQUEST_BODY = {"ids": [], "on": False}

AUTHORIZER_CONFIG = """
from jupyter_server.auth import Authorizer

class HeaderAuthorizer(Authorizer):
    def is_authorized(self, handler, user, action, resource):
        return f"{action} {resource}" != handler.request.headers.get("Deny")

c.ServerApp.authorizer_class = HeaderAuthorizer
"""


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    """Yield a server with an authorizer and a store shared with notebooks outside its root."""
    directory = tmp_path_factory.mktemp("hub")
    (directory / "config.py").write_text(AUTHORIZER_CONFIG)
    options = [f"--config={directory / 'config.py'}"]
    with lab_server.run_server(
        directory, *options, NBCHECKPOINT_DIR=str(directory / "store")
    ) as server:
        yield server


def get_statuses(server, notebook):
    return {row["name"]: row["status"] for row in server.list_rows(notebook)}


def get_own_row_names(server, notebook):
    listing = server.send_request("GET", "list", notebook).json()
    return [row["name"] for row in listing["rows"] if row["notebook"] == listing["notebook"]]


def clean_store(server, notebook):
    plan = server.send_request("GET", "clean", notebook).raise_for_status().json()
    return (
        server.send_request("POST", "clean", notebook, {"ids": plan["ids"]})
        .raise_for_status()
        .json()
    )


def rename_path(server, old_path, new_path):
    route = f"api/contents/{server.get_api_path(old_path)}"
    server.http.patch(route, json={"path": server.get_api_path(new_path)}).raise_for_status()


@pytest.mark.parametrize(("method", "route"), ROUTES)
@pytest.mark.parametrize("headers", [{}, {"Authorization": "token wrong"}])
def test_request_without_a_valid_token_is_rejected(server, notebook_path, method, route, headers):
    server.write_checkpoint(write_notebook(notebook_path), "model")
    # The XSRF cookie and parameter match, so only authentication can fail.
    response = httpx.request(
        method,
        f"{server.url}nbcheckpoint/{route}",
        params={"notebook": server.get_api_path(notebook_path), "name": "model", "_xsrf": "abcd"},
        headers={"Cookie": "_xsrf=abcd", **headers},
        trust_env=False,
    )
    assert response.status_code == 403
    assert get_statuses(server, notebook_path) == {"model": "complete"}


@pytest.mark.parametrize(("method", "route"), ROUTES)
def test_route_requires_the_authorizer_permission(shared_server, method, route):
    notebook = write_notebook(shared_server.root / f"{route}.ipynb")
    shared_server.write_unfinished_run(notebook, route, "running" if route == "pause" else "paused")

    def get_status_code_when_denied(action):
        query = {"notebook": notebook.name, "name": route}
        headers = {"Deny": f"{action} contents"}
        url = f"nbcheckpoint/{route}"
        return shared_server.http.request(
            method, url, params=query, headers=headers, json=REQUEST_BODY
        ).status_code

    required_action, other_action = ("read", "write") if method == "GET" else ("write", "read")
    assert get_status_code_when_denied(required_action) == 403
    assert get_status_code_when_denied(other_action) == 200


@pytest.mark.parametrize(("method", "route"), ROUTES)
def test_only_files_under_the_root_are_served(server, method, route):
    outside = write_notebook(server.root.parent / "root-sibling" / "outside.ipynb")
    hidden = write_notebook(server.root / ".hidden" / "inside.ipynb")
    for notebook in (outside, hidden):
        server.write_checkpoint(notebook, "private")
    traversal_paths = [
        "../root-sibling/outside.ipynb",
        "a/../../root-sibling/outside.ipynb",
        str(outside),
    ]
    for api_path in [*traversal_paths, ".hidden/inside.ipynb", "", ".", "missing.ipynb", "a\0b"]:
        response = server.send_request(method, route, api_path, REQUEST_BODY, name="private")
        assert response.status_code == 404, api_path
        assert "is not a file under this server's root" in response.json()["problem"]
    assert {version.status for version in server.get_store(outside).list_series().popitem()[1]} == {
        "complete"
    }


def test_symlinked_directory_is_served(server, notebook_path, tmp_path):
    notebook_path.parent.symlink_to(tmp_path)
    server.write_checkpoint(write_notebook(notebook_path), "model")
    assert get_own_row_names(server, notebook_path) == ["model"]


def test_shared_store_lists_only_notebooks_under_the_root(shared_server):
    notebook = write_notebook(shared_server.root / "a" / "own.ipynb")
    shared_server.write_checkpoint(notebook, "own")
    shared_server.write_checkpoint(shared_server.root / "b" / "inside.ipynb", "inside")
    outside_checkpoints = [
        shared_server.write_checkpoint(shared_server.root.parent / "outside.ipynb", "outside")
        for _ in range(2)
    ]
    assert not (notebook.parent / ".nbcheckpoint").exists()
    assert get_own_row_names(shared_server, notebook) == ["own"]
    assert get_statuses(shared_server, notebook).keys() & {"inside", "outside"} == {"inside"}
    for method, route in ROW_ROUTES:
        response = shared_server.send_request(
            method, route, notebook, owner="outside.ipynb", name="outside"
        )
        assert response.status_code == 404
    assert shared_server.send_request(
        "POST", "invalidate", notebook, owner="root/b/inside.ipynb", name="inside"
    ).is_success
    assert get_statuses(shared_server, notebook)["inside"] == "invalidated"
    assert "outside" not in shared_server.send_request("GET", "clean", notebook).text
    body = {"ids": [outside_checkpoints[0].name[-10:]]}
    assert shared_server.send_request("POST", "clean", notebook, body).json()["ids"] == []
    assert outside_checkpoints[0].exists()


def test_invalidate_and_undo_affect_one_row(server, notebook_path):
    for name in ("model", "features"):
        server.write_checkpoint(write_notebook(notebook_path), name)
    server.send_request("POST", "invalidate", notebook_path, name="model").raise_for_status()
    assert get_statuses(server, notebook_path) == {"model": "invalidated", "features": "complete"}
    server.send_request("POST", "undo", notebook_path, name="model").raise_for_status()
    assert get_statuses(server, notebook_path) == {"model": "complete", "features": "complete"}


@pytest.mark.parametrize("query", [{}, {"name": ""}, {"name": "modle"}, {"name": "../model"}])
def test_unmatched_name_invalidates_nothing(server, notebook_path, query):
    server.write_checkpoint(write_notebook(notebook_path), "model")
    assert server.send_request("POST", "invalidate", notebook_path, **query).status_code == 400
    assert get_statuses(server, notebook_path) == {"model": "complete"}


def test_rows_list_their_applicable_actions(server, notebook_path):
    write_notebook(notebook_path)
    for status in ("running", "paused", "failed", "interrupted"):
        server.write_unfinished_run(notebook_path, status, status)
    server.write_unfinished_run(notebook_path, "started", "running", kind=CheckpointKind.START)
    server.write_unfinished_run(
        notebook_path, "never saved", "interrupted", kind=CheckpointKind.START
    )
    for name in ("complete", "invalidated"):
        server.write_checkpoint(notebook_path, name)
    server.send_request("POST", "invalidate", notebook_path, name="invalidated").raise_for_status()
    server.write_checkpoint(notebook_path, "manual", kind=CheckpointKind.VALUES)
    (server.write_checkpoint(notebook_path, "damaged") / "manifest.json").write_text("{")
    untrusted_server = replace(server, env=server.env | {"NBCHECKPOINT_SECRET": "someone else's"})
    untrusted_server.write_unfinished_run(notebook_path, "not trusted", "paused")
    assert {row["name"]: " ".join(row["verbs"]) for row in server.list_rows(notebook_path)} == {
        "started": "pause",
        "running": "pause restore",
        **dict.fromkeys(["paused", "failed", "interrupted"], "restore invalidate adopt resume pin"),
        "complete": "restore invalidate adopt pin",
        "invalidated": "undo",
        "manual": "restore invalidate pin",
        "damaged": "invalidate",
        "not trusted": "invalidate",
    }


def test_pause_affects_only_a_running_cell(server, notebook_path):
    running_files = server.write_unfinished_run(write_notebook(notebook_path), "train", "running")
    paused_files = server.write_unfinished_run(notebook_path, "label", "paused")
    response = server.send_request("POST", "pause", notebook_path, name="label")
    assert "is not running" in response.json()["problem"]
    server.send_request("POST", "pause", notebook_path, name="train").raise_for_status()
    assert (running_files.take_pause_request(), paused_files.take_pause_request()) == (
        True,
        False,
    )


def test_adoption_is_pending_until_consumed_or_undone(server, notebook_path):
    server.write_unfinished_run(write_notebook(notebook_path), "train", "failed")
    server.write_checkpoint(notebook_path, "manual", kind=CheckpointKind.VALUES)
    error_response = server.send_request("POST", "adopt", notebook_path, name="manual")
    assert error_response.json() == {"problem": "manual cannot be adopted: no cell saved it."}

    [adopted] = server.send_request("POST", "adopt", notebook_path, name="train").json()
    assert adopted["position"] == {"text": "item 3 of 10", "done": 3, "total": 10}
    assert "undo-adopt" in server.list_rows(notebook_path)[0]["verbs"]
    store = server.get_store(notebook_path)
    assert adoption.take_adoption_request(store, notebook_path.name, "train").id == adopted["id"]
    server.send_request("POST", "adopt", notebook_path, name="train").raise_for_status()
    response = server.send_request("POST", "undo-adopt", notebook_path, name="train")
    assert response.json()[0]["withdrawn"]
    assert (
        adoption.take_adoption_request(server.get_store(notebook_path), notebook_path.name, "train")
        is None
    )
    assert "undo-adopt" not in server.list_rows(notebook_path)[0]["verbs"]


def test_clean_deletes_only_the_planned_versions(server, notebook_path):
    write_notebook(notebook_path)
    pinned, old, pinned_later, superseded_later = (
        server.write_checkpoint(notebook_path, "model", files={"data": bytes(5000)})
        for _ in range(4)
    )
    invalidated = server.write_checkpoint(notebook_path.with_name("other.ipynb"), "draft")
    server.send_request(
        "POST", "invalidate", notebook_path, owner="other.ipynb", name="draft"
    ).raise_for_status()
    server.send_request("POST", "pin", notebook_path, name=pinned.name[-10:]).raise_for_status()
    plan = server.send_request("GET", "clean", notebook_path).json()
    counts = [(entry["name"], entry["old"], entry["invalidated"]) for entry in plan["names"]]
    assert counts == [("model", 2, 0), ("draft", 0, 1)]
    assert old.exists()

    server.send_request(
        "POST", "pin", notebook_path, name=pinned_later.name[-10:]
    ).raise_for_status()
    newest = server.write_checkpoint(notebook_path, "model")
    bytes_before = server.send_request("GET", "list", notebook_path).json()["bytes"]
    report = server.send_request("POST", "clean", notebook_path, {"ids": plan["ids"]}).json()
    assert not any(directory.exists() for directory in (old, invalidated))
    assert all(directory.exists() for directory in (pinned, pinned_later, superseded_later, newest))
    bytes_after = server.send_request("GET", "list", notebook_path).json()["bytes"]
    assert bytes_before - bytes_after == report["freed"] - report["leftovers"] > 5000

    server.send_request("POST", "unpin", notebook_path, name="model").raise_for_status()
    assert len(clean_store(server, notebook_path)["ids"]) == 3


@pytest.mark.parametrize("route", ["clean", "autosave", "autocache"])
@pytest.mark.parametrize("body", [None, [], {}, {"ids": "all", "on": "false"}])
def test_invalid_request_body_changes_nothing(server, notebook_path, route, body):
    for _ in range(2):
        server.write_checkpoint(write_notebook(notebook_path), "model")
    before = server.send_request("GET", "list", notebook_path).json()
    assert server.send_request("POST", route, notebook_path, body).status_code == 400
    assert server.send_request("GET", "list", notebook_path).json() == before


def test_invalidate_and_clean_propagate_to_the_remote(server, notebook_path, tmp_path):
    def run_cli_on_other_machine(*arguments):
        command = [Path(sys.executable).with_name("nbcheckpoint"), *arguments]
        process = subprocess.run(
            command, cwd=other_notebook.parent, env=server.env, capture_output=True
        )
        assert process.returncode == 0, process.stderr
        return process.stdout

    other_notebook, remote = (
        write_notebook(tmp_path / "other-machine" / notebook_path.name),
        tmp_path / "remote",
    )
    server.write_checkpoint(write_notebook(notebook_path), "model")
    other_checkpoint = server.write_checkpoint(other_notebook, "model", files={"data": b"payload"})
    for notebook in (notebook_path, other_notebook):
        write_settings(notebook, remote=str(remote))
    run_cli_on_other_machine("push")
    response = server.send_request("POST", "invalidate", notebook_path, name="model")
    assert response.json()[0]["versions"] == 2
    run_cli_on_other_machine("pull")
    assert [row["status"] for row in json.loads(run_cli_on_other_machine("--json"))] == [
        "invalidated"
    ]

    server.send_request("POST", "undo", notebook_path, name="model").raise_for_status()
    local_id = server.get_store(notebook_path).list_versions(other_checkpoint.parent.name)[0].id
    wait_until(lambda: any(remote.rglob(f"*-{local_id}.json")))
    server.send_request("POST", "invalidate", notebook_path, name="model").raise_for_status()
    assert clean_store(server, notebook_path)["ids"] == [local_id]
    assert not any(remote.rglob(f"*-{local_id}.json"))


@pytest.mark.parametrize(
    "remote", ["redis://me:hunter2@{}", "redsi://me:hunter2@{}", "me:hunter2@{}"]
)
def test_remote_failure_is_a_warning_that_omits_the_password(server, notebook_path, remote):
    server.write_checkpoint(write_notebook(notebook_path), "model")
    with socket.socket() as closed_port_socket:
        closed_port_socket.bind(("127.0.0.1", 0))
        write_settings(
            notebook_path, remote=remote.format(f"127.0.0.1:{closed_port_socket.getsockname()[1]}")
        )
        responses = [
            server.send_request(*route, notebook_path, REQUEST_BODY, name="model")
            for route in ROUTES
        ]
    headers = [unquote(response.headers.get("Nbcheckpoint-Warnings", "")) for response in responses]
    for action_name in ("invalidate", "undo"):
        assert "remote" in headers[ROUTES.index(("POST", action_name))].lower()
    assert responses[ROUTES.index(("POST", "invalidate"))].json()[0]["versions"] == 1
    assert "hunter2" not in str([headers, [response.text for response in responses]])


@pytest.mark.parametrize("status", ["running", "paused"])
def test_non_integer_counts_are_null(server, notebook_path, status):
    server.write_unfinished_run(
        write_notebook(notebook_path), "train", status, done={}, total=float("inf")
    )
    assert server.list_rows(notebook_path)[0]["position"] == {
        "text": "item {} of inf",
        "done": None,
        "total": None,
    }


def test_checkpoint_deleted_during_listing_is_not_reported_as_corrupt(
    server, notebook_path, monkeypatch
):
    deleted = server.write_checkpoint(write_notebook(notebook_path), "model")
    remaining = server.write_checkpoint(notebook_path, "model")
    store = server.get_store(notebook_path)
    stale_listing = store.list_series()
    shutil.rmtree(deleted)
    monkeypatch.setattr(type(store), "list_series", lambda *_: dict(stale_listing))
    assert [[version.path for version in row.versions] for row in catalog.list_rows(store)] == [
        [remaining]
    ]


def test_listing_creates_no_store(server, notebook_path):
    assert server.list_rows(write_notebook(notebook_path)) == []
    assert list(notebook_path.parent.iterdir()) == [notebook_path]


@pytest.mark.parametrize("corrupt_content", [b"", b"\xff\x00", b"[]", b'{"format": 1, "name": 3}'])
def test_corrupt_manifest_affects_only_its_row(server, notebook_path, corrupt_content):
    server.write_checkpoint(write_notebook(notebook_path), "intact")
    (server.write_checkpoint(notebook_path, "corrupt") / "manifest.json").write_bytes(
        corrupt_content
    )
    assert get_statuses(server, notebook_path) == {"intact": "complete", "corrupt": "damaged"}
    response = server.send_request("GET", "show", notebook_path, name="corrupt")
    assert response.json()["variables"] == []


def test_nan_is_not_sent_to_the_browser(server, notebook_path):
    server.write_checkpoint(write_notebook(notebook_path), "corrupt", dollars=float("nan"))
    assert "NaN" not in server.send_request("GET", "list", notebook_path).text
    assert get_statuses(server, notebook_path) == {"corrupt": "damaged"}


def test_show_returns_the_last_figure_and_the_other_versions(server, notebook_path):
    first, last = (base64.b64encode(image).decode() for image in (b"first", b"last"))
    outputs = [{"data": {"image/png": first}}, {"data": {"image/png": last}}, {"text": "done"}]
    server.write_checkpoint(write_notebook(notebook_path), "plot", reason="it was new")
    directory = server.write_checkpoint(
        notebook_path, "plot", files={OUTPUTS_FILENAME: json.dumps(outputs).encode()}
    )
    details = server.send_request("GET", "show", notebook_path, name="plot").json()
    assert details["figure"] == f"data:image/png;base64,{last}"
    assert [version["reason"] for version in details["versions"]] == ["it was new"]
    (directory / OUTPUTS_FILENAME).write_text("damaged")
    assert server.send_request("GET", "show", notebook_path, name="plot").json() == details | {
        "figure": ""
    }


def test_list_supports_etags_and_does_not_update_last_activity(server, notebook_path):
    server.write_checkpoint(write_notebook(notebook_path), "model")
    last_activity = server.http.get("api/status").json()["last_activity"]
    first_response = server.send_request("GET", "list", notebook_path)
    conditional_request = {
        "url": first_response.url,
        "headers": {"If-None-Match": first_response.headers["Etag"]},
    }
    assert server.http.get(**conditional_request).status_code == 304
    server.write_checkpoint(notebook_path, "features")
    assert server.http.get(**conditional_request).status_code == 200
    assert server.http.get("api/status").json()["last_activity"] == last_activity


# Opening a manifest blocks for as long as the named pipe has a writer.
BLOCKING_CONFIG = """
import os, pathlib, sys
def block_open(event, arguments):
    if event == "open" and str(arguments[0]).endswith("manifest.json") and os.path.exists({pipe_path!r}):
        pathlib.Path({pipe_path!r}).read_bytes()
sys.addaudithook(block_open)
"""


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs a named pipe")
def test_blocked_disk_read_does_not_block_the_server(tmp_path):
    os.mkfifo(pipe_path := tmp_path / "pipe")
    config = tmp_path / "config.py"
    config.write_text(BLOCKING_CONFIG.format(pipe_path=str(pipe_path)))
    with (
        lab_server.run_server(tmp_path, f"--config={config}") as server,
        ThreadPoolExecutor() as pool,
    ):
        notebook_path = write_notebook(server.root / "analysis.ipynb")
        server.write_checkpoint(notebook_path, "model")
        future = pool.submit(get_statuses, server, notebook_path)
        with pipe_path.open("wb"):  # Blocks until the server opens the manifest.
            assert server.http.get("api/status").is_success
            assert not future.done()
            pipe_path.unlink()
        assert future.result() == {"model": "complete"}


def test_rows_follow_a_renamed_notebook(server, notebook_path):
    for name in ("first", "second"):
        server.write_checkpoint(write_notebook(notebook_path), name)
    server.write_checkpoint(notebook_path.with_name("other.ipynb"), "other")
    rename_path(server, notebook_path, renamed := notebook_path.with_name("final.ipynb"))
    wait_until(lambda: get_own_row_names(server, renamed) == ["first", "second"])
    assert get_own_row_names(server, write_notebook(notebook_path)) == []


def test_rows_follow_a_renamed_directory_in_a_shared_store(shared_server):
    shared_server.write_checkpoint(
        write_notebook(shared_server.root / "draft" / "deep" / "a.ipynb"), "moved"
    )
    shared_server.write_checkpoint(
        unmoved_notebook := write_notebook(shared_server.root / "draft 2" / "a.ipynb"), "unmoved"
    )
    rename_path(shared_server, shared_server.root / "draft", shared_server.root / "final")
    wait_until(
        lambda: (
            get_own_row_names(shared_server, shared_server.root / "final" / "deep" / "a.ipynb")
            == ["moved"]
        )
    )
    assert get_own_row_names(shared_server, unmoved_notebook) == ["unmoved"]


def test_invalidation_persists_after_a_notebook_rename(server, notebook_path):
    other_checkpoint = server.write_checkpoint(notebook_path.with_name("other.ipynb"), "model")
    server.write_checkpoint(write_notebook(notebook_path), "model")
    server.send_request("POST", "invalidate", notebook_path, name="model").raise_for_status()
    rename_path(server, notebook_path, renamed := notebook_path.with_name("final.ipynb"))
    wait_until(lambda: get_own_row_names(server, renamed) == ["model"])
    marks = server.get_store(notebook_path).list_versions(other_checkpoint.parent.name)[0].marks
    assert marks.get_hidden_ids("final.ipynb") == {other_checkpoint.name[-10:]}


def test_server_does_not_import_deserialization_modules():
    code = "import sys, nbcheckpoint.server.extension; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "nbcheckpoint.management.operations" in modules
    assert not modules & {
        "nbcheckpoint.serialization",
        "nbcheckpoint.tracking",
        "nbcheckpoint.cache",
        "nbcheckpoint.cells",
        "cloudpickle",
        "joblib",
    }
