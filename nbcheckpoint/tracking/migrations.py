"""The registry of functions that convert the values of one version into those of the next."""

from collections.abc import Callable
from typing import Any

from nbcheckpoint.serialization.object_graph import ObjectGraph
from nbcheckpoint.serialization.secrets import SecretRegistry
from nbcheckpoint.tracking.inputs import InputKey, MigrationInput

type Migration = Callable[[Any], Any]

_migrations: dict[tuple[str, int], Migration] = {}  # by name and the version to migrate from


def register_migration(name: str, from_version: int, function: Migration) -> None:
    """Make `function` the migration of the cell or step `name` from `from_version`."""
    _migrations[name, from_version] = function


def get_migration(name: str, from_version: int) -> Migration | None:
    """Return the migration of the cell or step `name` from `from_version`, if there is one."""
    return _migrations.get((name, from_version))


def get_oldest_migratable_version(name: str, version: int) -> int:
    """Return the lowest version of `name` from which consecutive migrations lead to `version`."""
    while (name, version - 1) in _migrations:
        version -= 1
    return version


def make_migration_key(name: str, from_version: int, secrets: SecretRegistry) -> InputKey:
    """Return the input that makes migrated values miss once their migration is edited."""
    fingerprint = ObjectGraph(_migrations[name, from_version], secrets).fingerprint
    return MigrationInput(from_version, fingerprint, name).to_key()


def is_migration_unchanged(key: InputKey, secrets: SecretRegistry) -> bool:
    """Return whether the migration of `key` is unedited. Deleting it is not an edit."""
    from_version, _, name = MigrationInput.from_key(key)
    is_deleted = (name, from_version) not in _migrations
    return is_deleted or make_migration_key(name, from_version, secrets) == key
