"""Accesses of subprocesses and native code that raise no file event, or none in a watched tree."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from nbcheckpoint.serialization.scopes import Scopes
from nbcheckpoint.tracking.files import inferred_source, native_source, watcher
from nbcheckpoint.tracking.files.digests import FileDigests
from nbcheckpoint.tracking.files.mentions import parse_command, parse_file
from nbcheckpoint.tracking.files.peers import find_peer_paths
from nbcheckpoint.tracking.providers import is_on_disk
from nbcheckpoint.tracking.resolver import InputResolver
from nbcheckpoint.tracking.tracker import DependencyTracker

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs inotify")

PYTHON = f"{sys.executable} -S job.py"


def run_shell(command):
    subprocess.run(command, shell=True, check=True)


@pytest.fixture(autouse=True)
def enter_project(isolate_process, monkeypatch):
    run_shell("mkdir -p project/data/sub outside; echo 1 > outside/v; echo 1 > project/data/sub/b")
    monkeypatch.chdir("project")
    watcher._discard_inherited_watcher()  # Another test may have watched a parent directory.
    yield
    watcher._discard_inherited_watcher()


@pytest.fixture
def track_command(namespace, store):
    """Return a function that runs a command, and returns its dependencies and its changed inputs."""

    def create_resolver():
        return InputResolver(Scopes(namespace), store, FileDigests(store))

    def track_command(command, change=":", ignore=()):
        tracker = DependencyTracker(create_resolver(), ignore)
        tracker.start()
        try:
            exec("import os; os.system(command)", namespace | {"command": command})
        finally:
            tracker.stop()
        dependencies = tracker.collect_dependencies()
        run_shell(change)
        resolver = create_resolver()
        return dependencies, [
            key.label
            for key, digest in dependencies.inputs.items()
            if is_on_disk(key) and resolver.compute_digest(key) != digest
        ]

    return track_command


@pytest.mark.parametrize(
    ("script", "change", "expected"),
    [
        ("du -s .", "echo 2 >> data/sub/b", "times:data/sub"),
        ("find . -size +1", "echo 2 >> data/sub/b", "times:data/sub"),
        ("cd data; ls -t sub", "touch -d 2020-01-01 data/sub/b", "times:data/sub"),
        ("test -f data/DONE", "touch data/DONE", "status:data/DONE"),
        ("n=DO; d=data; [ -e $d/sub/${n}NE ]", "touch data/sub/DONE", "status:data/sub/DONE"),
        ("test -f $1.done", "touch first.done", "status:first.done"),
        ("test -d data", "rm -r data", "present:data"),
        ("test -x data/sub/b", "chmod +x data/sub/b", "status:data/sub/b"),
        ("mkdir -p out/plots", "rmdir out/plots", "wrote:out/plots"),
        ("cat ../outside/v", "echo 2 > ../outside/v", "file:../outside/v"),
        ("cat $(dirname $PWD)/outside/v", "echo 2 > ../outside/v", "file:../outside/v"),
        ("echo 1 > ../outside/new", "rm ../outside/new", "wrote:../outside/new"),
    ],
)
def test_unreported_access_of_a_script_is_an_input(track_command, script, change, expected):
    Path("job.sh").write_text(script)
    assert expected in track_command("sh job.sh first", change)[1]
    run_shell("mkdir -p data/sub; touch data/sub/b")
    track_command("sh job.sh first")
    assert track_command("sh job.sh first", "touch plot.png")[1] in ([], ["listing:.", "status:."])


def test_components_of_a_path_are_joined(track_command):
    Path("job.py").write_text("import os; os.path.getsize(os.path.join('data', 'sub', 'b'))")
    assert track_command(PYTHON, "echo 2 >> data/sub/b")[1] == ["status:data/sub/b"]


def test_rewriting_equal_files_changes_no_input(track_command):
    Path("job.py").write_text("import glob; [open(p) for p in glob.glob('data/sub/*')]")
    Path("plot.png").touch()
    assert track_command(PYTHON, "touch job.py data/sub/b; echo 2 > plot.png")[1] == []


def test_directory_in_a_configuration_file_is_watched(track_command):
    Path("job.sh").write_text("cat $(cat paths.cfg)/*")
    Path("paths.cfg").write_text("../outside")
    assert track_command("sh job.sh", "echo 2 > ../outside/v")[1] == ["file:../outside/v"]


def test_directory_in_an_environment_variable_is_watched(track_command, monkeypatch):
    monkeypatch.setenv("DATA_ROOT", "../outside")
    Path("job.sh").write_text("cat $DATA_ROOT/*")
    assert track_command("sh job.sh", "echo 2 > ../outside/v")[1] == ["file:../outside/v"]


def test_directory_that_is_found_after_the_run_is_keyed_by_status(track_command, monkeypatch):
    Path("job.sh").write_text("cat ../outside/*")
    assert track_command("sh j*.sh", "echo 2 >> ../outside/v")[1] == ["tree:../outside"]
    monkeypatch.setattr(inferred_source, "MAX_TREE_ENTRIES", 1)
    assert "../outside are too many" in track_command("sh j*.sh")[0].uncacheable_reason.message


def test_command_extends_the_watches_to_the_whole_tree(track_command, monkeypatch):
    monkeypatch.setattr(watcher, "MAX_WATCHES_PER_TREE", 1)
    dependencies, changes = track_command("cat */*/*", "echo 2 > data/sub/b")
    assert (dependencies.uncacheable_reason, changes) == (None, ["file:data/sub/b"])


def test_command_in_a_partly_watched_tree_is_uncacheable(track_command, monkeypatch):
    monkeypatch.setattr(watcher, "MAX_WATCHES_PER_TREE", 1)
    monkeypatch.setattr(watcher, "MAX_TOTAL_WATCHES", 2)
    assert "below data are too many" in track_command("true")[0].uncacheable_reason.message
    assert track_command("true", ignore=["data"])[0].uncacheable_reason is None


def test_without_events_mentioned_files_count_and_the_rest_is_named(track_command, monkeypatch):
    monkeypatch.setattr(native_source, "get_watcher", lambda: None)
    Path("job.sh").write_text("cat data/sub/b")
    dependencies, changes = track_command("sh job.sh", "echo 2 > data/sub/b")
    assert [label.partition(":")[2] for label in changes] == ["data/sub/b"]
    assert native_source.UNOBSERVED_FILES_RESOURCE in dependencies.untracked_resources


def test_appended_components_are_not_absolute_paths():
    Path("job.py").write_text("a + '/one', f'{a}/two', '/three/x'")
    assert parse_file(os.path.abspath("job.py")).paths == {"/three/x"}
    assert parse_command('cat ${a}/one "$a"/two $(pwd)/three /four').paths == {"/four"}


def test_peers_resemble_an_own_file_that_does_not_name_them():
    Path("a.xml").write_text("<include>part.xml</include>")
    own, peer, *others = map(os.path.realpath, ["a.xml", "b.xml", "part.xml", "a.dtd"])
    assert find_peer_paths([own, peer, *others], [own]) == {peer}


def test_watcher_exists_if_the_limit_on_watches_is_hidden(monkeypatch):
    monkeypatch.setattr(watcher, "_USER_WATCH_LIMIT_PATH", "missing")
    watcher._discard_inherited_watcher()
    assert watcher.get_watcher()
