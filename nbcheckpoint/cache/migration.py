"""Converting the values of an older version with the user's migrations, in place of a run."""

from collections.abc import Iterable
from typing import Any

from nbcheckpoint.cache.context import CacheRequest
from nbcheckpoint.cache.validation import InputValidator
from nbcheckpoint.errors import MigrationError, summarize_error
from nbcheckpoint.serialization.pickler import is_definition
from nbcheckpoint.storage.checkpoint import Checkpoint, StoredResult
from nbcheckpoint.storage.manifest import Manifest
from nbcheckpoint.tracking.inputs import (
    TRUE_DIGEST,
    InputKey,
    InputKind,
    get_whole_key,
    parse_inputs,
)
from nbcheckpoint.tracking.migrations import (
    get_migration,
    get_oldest_migratable_version,
    make_migration_key,
)
from nbcheckpoint.tracking.resolver import InputResolver
from nbcheckpoint.tracking.tracker import DependencyTracker

# These inputs depend on the old code and not on its data, so they are not compared.
_CODE_SPECIFIC_KINDS = (InputKind.FUNCTION_CACHE, InputKind.HANDLES, InputKind.SCOPE_NAMES)
# Inputs that the tracker derives from the new code, so the migrated result does not inherit them.
_UNINHERITED_KINDS = (InputKind.VARIABLE, InputKind.PART, InputKind.SCOPE_NAMES)


def can_migrate(request: CacheRequest) -> bool:
    """Return whether `request` is not forced, and a migration to its version is registered."""
    options = request.options
    return get_migration(request.name, options.version - 1) is not None and not options.force


def select_migration_sources(
    request: CacheRequest, versions: Iterable[Checkpoint], resolver: InputResolver
) -> list[Checkpoint]:
    """Return the `versions` from which migrations lead to that of `request`, highest first.

    A migration is valid only for the code that its target version had at first. So the list is
    empty if that code, or a definition in `resolver` that it uses, has been edited since.
    """
    if not can_migrate(request):
        return []
    target_version = request.options.version
    versions = list(versions)
    validator = InputValidator(resolver, request.options.ignore)
    for checkpoint in versions:
        if checkpoint.summary.version != target_version:
            continue
        if checkpoint.code_digest != request.code_digest:
            return []
        changed_keys = validator.iter_changed_inputs(
            checkpoint, lambda key: not _is_definition_input(key, resolver)
        )
        if any(get_whole_key(key).kind is InputKind.VARIABLE for key in changed_keys):
            return []
    oldest_version = get_oldest_migratable_version(request.name, target_version)
    sources = [
        checkpoint
        for checkpoint in versions
        if oldest_version <= checkpoint.summary.version < target_version
    ]
    return sorted(sources, key=lambda checkpoint: -checkpoint.summary.version)


def has_same_data(
    request: CacheRequest, old_result: StoredResult, created_at: float, tracker: DependencyTracker
) -> bool:
    """Return whether `old_result` is valid for the current data, whatever its code was.

    Args:
        request: The new version's code and options.
        old_result: A result of an older version.
        created_at: The Unix time at which `old_result` was saved.
        tracker: Knows which variables the new code reads.
    """

    def is_irrelevant(key: InputKey) -> bool:
        key = get_whole_key(key)
        if key.kind is InputKind.VARIABLE and key.name not in tracker.read_graphs:
            return True
        return key.kind in _CODE_SPECIFIC_KINDS or _is_definition_input(key, tracker.resolver)

    if old_result.manifest.uncacheable_reason or request.options.has_expired(created_at):
        return False
    validator = InputValidator(tracker.resolver, request.options.ignore)
    return validator.has_same_inputs(old_result, is_irrelevant)


def apply_migrations(
    request: CacheRequest, old_manifest: Manifest, values: Any, tracker: DependencyTracker
) -> Any:
    """Return `values` migrated from the version of `old_manifest` to that of `request`.

    The old inputs and the migrations themselves are added to the inputs in `tracker`.

    Raises:
        MigrationError: A migration raised an exception.
    """
    inputs = {
        key: digest
        for key, digest in parse_inputs(old_manifest.inputs).items()
        if key.kind not in _UNINHERITED_KINDS
    }
    for version in range(old_manifest.version, request.options.version):
        inputs[make_migration_key(request.name, version, tracker.resolver.secrets)] = TRUE_DIGEST
        migration = get_migration(request.name, version)
        assert migration is not None  # `select_migration_sources` found a chain without gaps.
        try:
            values = migration(values)
        except Exception as error:
            raise MigrationError(
                f"{request.name}: the migration from version {version} failed "
                f"({summarize_error(error)}), so nothing ran. Version {old_manifest.version} is "
                "kept: fix or remove the migration."
            ) from error
    tracker.merge_inputs(inputs, old_manifest.untracked_resources)
    return values


def _is_definition_input(key: InputKey, resolver: InputResolver) -> bool:
    """Return whether `key` is a variable that holds a function, a class or a module."""
    key = get_whole_key(key)
    return key.kind is InputKind.VARIABLE and is_definition(resolver.scopes.get_value(key.name))
