import pytest

from nbcheckpoint.cache.migration import apply_migrations, can_migrate, select_migration_sources
from nbcheckpoint.errors import MigrationError
from nbcheckpoint.tracking.migrations import register_migration
from nbcheckpoint.tracking.tracker import DependencyTracker


def test_only_versions_with_a_complete_chain_are_sources(notebook, request):
    name = request.node.name
    versions = [notebook.save("y = 1", name, version=version) for version in (1, 2, 3)]
    register_migration(name, 2, dict)
    register_migration(name, 3, dict)
    resolver = notebook.context.create_resolver()
    target = notebook.make_request("y = 4", name, version=4)
    assert select_migration_sources(target, versions, resolver) == [versions[2], versions[1]]
    assert not can_migrate(notebook.make_request("y = 4", name, version=4, force=True))


def test_an_edit_of_the_target_version_disables_migration(notebook, request):
    name = request.node.name
    versions = [notebook.save("y = 1", name), notebook.save("y = 2", name, version=2)]
    register_migration(name, 1, dict)
    edited = notebook.make_request("y = 3", name, version=2)
    assert select_migration_sources(edited, versions, notebook.context.create_resolver()) == []


def test_migrations_run_in_order_and_report_their_failure(notebook, request):
    name = request.node.name
    manifest = notebook.save("y = 1", name).manifest
    register_migration(name, 1, int)
    register_migration(name, 2, hex)
    target = notebook.make_request("", name, version=3)
    tracker = DependencyTracker(notebook.context.create_resolver(), ())
    assert apply_migrations(target, manifest, "255", tracker) == "0xff"
    with pytest.raises(MigrationError, match=r"from version 1 failed \(ValueError"):
        apply_migrations(target, manifest, "text", tracker)
