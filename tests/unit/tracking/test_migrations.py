import pytest

from nbcheckpoint.tracking import migrations


@pytest.fixture(autouse=True)
def registry(monkeypatch):
    monkeypatch.setattr(migrations, "_migrations", registry := {})
    return registry


def test_a_gap_ends_the_chain_of_migrations():
    for from_version in (1, 3, 4):
        migrations.register_migration("fit", from_version, abs)
    assert migrations.get_oldest_migratable_version("fit", 5) == 3
    assert migrations.get_migration("fit", 2) is None


def test_editing_a_migration_changes_its_input_but_deleting_it_does_not(resolver, registry):
    migrations.register_migration("fit", 1, abs)
    key = migrations.make_migration_key("fit", 1, resolver.secrets)
    assert resolver.compute_digest(key) == "True"
    migrations.register_migration("fit", 1, round)
    assert resolver.compute_digest(key) == "False"
    registry.clear()
    assert resolver.compute_digest(key) == "True"
