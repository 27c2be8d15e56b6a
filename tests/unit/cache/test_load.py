import os
import sys

import pytest

from nbcheckpoint.cache.load import CheckpointLoader, make_environment_label
from nbcheckpoint.errors import CheckpointError, DamagedError, RequirementFailed
from nbcheckpoint.serialization.saved_state import SavedState
from tests.unit.cache.harness import corrupt_values


def load_hit(notebook, checkpoint, **options):
    request = notebook.make_request(checkpoint.manifest.code, **options)
    resolver = notebook.context.create_resolver()
    return CheckpointLoader(notebook.context).load_hit(request, checkpoint, resolver)


def load_state(notebook, checkpoint, **loader_options):
    loader = CheckpointLoader(notebook.context, **loader_options)
    return loader.load_state(checkpoint, notebook.context.create_resolver())


def test_a_hit_changes_nothing_until_it_is_applied(notebook, monkeypatch):
    monkeypatch.setenv("LOAD_TEST_MODE", "before")
    notebook.execute("import os; items = [1]")
    checkpoint = notebook.save(
        "items.append(2); y = [items]; os.environ['LOAD_TEST_MODE'] = 'after'"
    )
    notebook.execute("del y; items = [1]; os.environ['LOAD_TEST_MODE'] = 'before'")
    items = notebook.variables["items"]
    hit = load_hit(notebook, checkpoint)
    assert (items, os.environ["LOAD_TEST_MODE"]) == ([1], "before")
    hit.apply()
    assert (items, os.environ["LOAD_TEST_MODE"]) == ([1, 2], "after")
    assert notebook.variables["y"][0] is items


def test_a_hit_unbinds_skipped_variables(notebook):
    checkpoint = notebook.save("model = [1]; y = 2", skip=("model",))
    load_hit(notebook, checkpoint, skip=("model",)).apply()
    assert "model" not in notebook.variables


def test_the_requirement_sees_inputs_as_the_run_left_them(notebook):
    notebook.execute("items = [1]")
    checkpoint = notebook.save("items.append(2)")
    notebook.execute("items = [1]")
    load_hit(notebook, checkpoint, require="len(items) == 2")
    with pytest.raises(RequirementFailed):
        load_hit(notebook, checkpoint, require="len(items) == 1")


def test_load_state_needs_no_inputs(notebook):
    notebook.execute("items = [1]")
    checkpoint = notebook.save("y = [items]")
    notebook.restart()
    assert load_state(notebook, checkpoint).values["y"] == [[1]]


def test_corruption_is_explained_and_recorded(notebook):
    checkpoint = notebook.save("y = 12345")
    corrupt_values(checkpoint)
    with pytest.raises(DamagedError, match="Run its cell"):
        load_state(notebook, checkpoint)
    assert notebook.store.list_versions(checkpoint.series)[0].is_corrupt


def test_another_package_version_needs_permission(notebook):
    checkpoint = notebook.save("y = 1")
    checkpoint.authenticate().packages["pytest"] = "0.0.1"
    with pytest.raises(CheckpointError, match="--allow-version-mismatch"):
        load_state(notebook, checkpoint)
    assert load_state(notebook, checkpoint, allow_version_mismatch=True).values == {"y": 1}


def test_selected_effects_omit_what_is_superseded_present_or_impossible(notebook):
    effects = {"environment": {"OLD": "1", "NEW": "2"}, "folder": "missing"}
    state = SavedState(effects=effects, module_roots=[sys.path[0], "/new/root"])
    selected = CheckpointLoader(notebook.context).select_effects(
        state, notebook.context.create_resolver(), {make_environment_label("OLD")}
    )
    assert selected.environment == {"NEW": "2"}
    assert selected.working_directory is None
    assert selected.sys_path.after == ["/new/root"]
