import ast

import pytest

from nbcheckpoint.cells.lookup import CellLookup, migrate_cell
from nbcheckpoint.errors import MigrationError, ReasonCode
from nbcheckpoint.storage.adoption import request_adoption
from nbcheckpoint.tracking.migrations import register_migration
from tests.unit.cache.harness import corrupt_values


def look_up(notebook, source, **options):
    request = notebook.make_request(source, **options)
    return CellLookup(
        request, notebook.context.create_resolver(), ast.parse(request.source)
    ).find_hit()


def test_an_older_checkpoint_hits_when_its_inputs_return(notebook):
    notebook.execute("x = 1")
    first = notebook.save("y = x")
    notebook.execute("x = 2")
    notebook.save("y = x")
    notebook.execute("x = 1")
    hit = look_up(notebook, "y = x")
    assert hit.stored_result.id == first.id
    assert hit.loaded_state.values == {"y": 1}


@pytest.mark.parametrize(
    ("source", "options", "code"),
    [
        ("y = 1", {"name": "other"}, ReasonCode.NO_CHECKPOINT),
        ("y = 2", {}, ReasonCode.CODE_CHANGED),
        ("y = 1", {"force": True}, ReasonCode.FORCED),
        ("y = 1", {"expires": 0}, ReasonCode.EXPIRED),
        ("y = 1", {"depends": ("data.csv",)}, ReasonCode.OPTION_MISMATCH),
        ("y = 1", {"require": "y > 1"}, ReasonCode.REQUIREMENT_FAILED),
    ],
)
def test_reasons_for_a_miss(notebook, source, options, code):
    notebook.save("y = 1")
    assert look_up(notebook, source, **options).reason.code is code


def test_a_cell_that_changes_its_own_input_gets_a_hint(notebook):
    notebook.execute("count = 0")
    notebook.save("count += 1")
    assert str(look_up(notebook, "count += 1")) == (
        "`count` changed (this cell changes `count` itself)"
    )


def test_a_corrupt_checkpoint_is_to_be_replaced(notebook):
    checkpoint = notebook.save("y = 12345")
    corrupt_values(checkpoint)
    for _ in range(2):  # The first lookup detects it, and the second reads the mark.
        miss = look_up(notebook, "y = 12345")
        assert miss.reason.code is ReasonCode.CORRUPT
        assert [version.id for version in miss.replaces] == [checkpoint.id]


def test_an_adoption_request_applies_until_a_result_is_saved(notebook):
    checkpoint = notebook.save("y = 1")
    request_adoption(notebook.store, notebook.context.notebook, "cell", checkpoint)
    [candidate] = look_up(notebook, "y = 2").resume_candidates
    assert candidate.is_adopted
    assert candidate.checkpoint.id == checkpoint.id
    assert look_up(notebook, "y = 2").resume_candidates[0].is_adopted
    notebook.save("y = 2")
    assert look_up(notebook, "y = 3").resume_candidates == []


@pytest.fixture
def migrate(notebook, request):
    """Save version 1 of a cell. Return a function that migrates it with a given lambda."""
    name = request.node.name
    notebook.execute("x = 3")
    notebook.save("y = x", name)

    def run_migration(migration_source):
        register_migration(name, 1, eval(migration_source, notebook.variables))
        target = notebook.make_request("z = x * 2", name, version=2)
        return migrate_cell(target, notebook.context.create_resolver(), ast.parse(target.source))

    return run_migration


def test_migrated_values_are_bound_and_saved(notebook, migrate):
    checkpoint = migrate("lambda old: {'z': old['y'] * 2}")
    assert notebook.variables["z"] == 6
    assert checkpoint.manifest.version == 2
    assert checkpoint.manifest.reason == "it was migrated from version 1"


def test_changed_data_prevents_migration(notebook, migrate):
    notebook.execute("x = 4")
    assert migrate("lambda old: {'z': old['y'] * 2}") is None
    assert "z" not in notebook.variables


def test_a_migration_must_return_variables_by_name(migrate):
    with pytest.raises(MigrationError, match="as a dict"):
        migrate("lambda old: [old]")
