"""The provider interface, the provider of each kind of input, and functions that dispatch to it."""

import os
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from fnmatch import fnmatch
from typing import Any, ClassVar, Protocol, override

from nbcheckpoint.formatting import format_list
from nbcheckpoint.remote.sync import fetch_view_for_name
from nbcheckpoint.serialization import lazy_imports
from nbcheckpoint.serialization.iterator_graph import IteratorGraph
from nbcheckpoint.serialization.object_graph import ObjectGraph
from nbcheckpoint.serialization.parts import format_part_name
from nbcheckpoint.serialization.scopes import (
    BUILTINS_SCOPE,
    CALL_SCOPE,
    FUNCTION_ARGUMENT,
    NOTEBOOK_SCOPE,
    UNBOUND,
    Scopes,
    format_variable_name,
    is_custom_builtin,
    split_variable_name,
)
from nbcheckpoint.serialization.secrets import SecretRegistry, compute_secret_digest
from nbcheckpoint.storage.catalog import list_rows
from nbcheckpoint.storage.marks import Marks
from nbcheckpoint.storage.store import Store
from nbcheckpoint.tracking import migrations, packages, process
from nbcheckpoint.tracking.figures import list_open_figures
from nbcheckpoint.tracking.files.digests import FileDigests, GlobPattern, compute_names_digest
from nbcheckpoint.tracking.hooks import unwrap_hooked
from nbcheckpoint.tracking.indirect_packages import UnconfiguredInput
from nbcheckpoint.tracking.inputs import (
    TRUE_DIGEST,
    UNDEFINED_DIGEST,
    AppendedRangeInput,
    ExpiryInput,
    InputKey,
    InputKind,
    LazyImportInput,
    MigrationInput,
    StepVersionInput,
    get_whole_key,
    make_variable_key,
)
from nbcheckpoint.tracking.library_environment import ALL_ENVIRONMENT_NAMES, EnvironmentInput
from nbcheckpoint.tracking.library_settings import SETTING_GROUPS
from nbcheckpoint.tracking.library_values import ValuesInput, read_overrides
from nbcheckpoint.tracking.random_state import GENERATORS, UNSEEDED_DIGEST
from nbcheckpoint.tracking.setting_tracker import SettingInput
from nbcheckpoint.tracking.statement_tracker import (
    SUBCLASSES_NAME,
    StatementsInput,
    compute_statements_digest,
)
lazy from nbcheckpoint.tracking.handles import compute_handle_digest
lazy from nbcheckpoint.tracking.native_seeds import find_seeded_packages


class ProviderContext(Protocol):
    """The parts of `InputResolver` that a provider may use. They are documented there."""

    scopes: Scopes
    store: Store
    notebook: str
    files: FileDigests
    secrets: SecretRegistry
    cache_digests: dict[str, str]

    def get_graph(self, variable_name: str) -> ObjectGraph: ...

    def get_names_digest(self, scope: str) -> str: ...

    def compute_fingerprint(self, value: Any) -> str: ...

    def compute_text_digest(self, text: str | None, secrets_seen: set[str]) -> str: ...


class InputProvider(ABC):
    """The behaviour of one `InputKind`.

    Attributes:
        is_on_disk: The input is a path or pattern that the file tracker maintains.
        is_machine_specific: The input's value is that of the process that ran a call, which may be
            a worker on another machine.
    """

    is_on_disk: ClassVar[bool] = False
    is_machine_specific: ClassVar[bool] = False

    @abstractmethod
    def compute_digest(self, key: InputKey, context: ProviderContext) -> str:
        """Return the digest that the input `key` has now."""

    def describe(self, key: InputKey) -> str:
        """Return a noun phrase for `key` that fits the sentence "... changed"."""
        return key.name

    def matches_ignore(self, key: InputKey, pattern: str) -> bool:
        """Return whether `--ignore pattern` excludes the input `key`."""
        return _matches_name(format_variable_name(key.name), pattern)

    def propagates_to_caller(self, digest: str) -> bool:
        """Return whether a call's input with `digest` is copied to the enclosing cell and calls.

        Otherwise a cell whose step was a hit would lack the input.
        """
        return True

    def get_required_module(self, key: InputKey) -> str | None:
        """Return the module that must be imported before `compute_digest` can read `key`."""
        return None


class _DerivedProvider(InputProvider):
    """An input of a call that the enclosing trackers record, or derive, by themselves."""

    @override
    def propagates_to_caller(self, digest: str) -> bool:
        return False


class _VariableProvider(_DerivedProvider):
    """The value of a variable."""

    @override
    def compute_digest(self, key: InputKey, context: ProviderContext) -> str:
        graph = context.get_graph(key.name)
        if graph.root is UNBOUND:
            is_builtin = is_custom_builtin(split_variable_name(key.name)[1])
            return BUILTINS_SCOPE if is_builtin else UNDEFINED_DIGEST
        if graph.unreadable_reason and type(graph) is not IteratorGraph:
            return graph.unreadable_reason.message
        return graph.fingerprint

    @override
    def describe(self, key: InputKey) -> str:
        name = format_variable_name(key.name)
        return "the function" if name == FUNCTION_ARGUMENT else f"`{name}`"

    @override
    def get_required_module(self, key: InputKey) -> str | None:
        return _get_scope_module(split_variable_name(key.name)[0])


class _PartProvider(_VariableProvider):
    """The value of a key, a column or an attribute of a variable."""

    @override
    def describe(self, key: InputKey) -> str:
        expression = format_part_name(key.name)
        return f"`{expression}`" if expression else super().describe(get_whole_key(key))

    @override
    def matches_ignore(self, key: InputKey, pattern: str) -> bool:
        return super().matches_ignore(get_whole_key(key), pattern)

    @override
    def get_required_module(self, key: InputKey) -> str | None:
        return super().get_required_module(get_whole_key(key))


class _FunctionCacheProvider(_VariableProvider):
    """The results in the `lru_cache`s that a variable reaches."""

    @override
    def compute_digest(self, key: InputKey, context: ProviderContext) -> str:
        context.get_graph(key.name)  # This fills `cache_digests`.
        return context.cache_digests.get(key.name, "")

    @override
    def describe(self, key: InputKey) -> str:
        return f"what `{format_variable_name(key.name)}` has cached"


class _HandlesProvider(_VariableProvider):
    """The state of the locks, pools and progress bars in a variable."""

    @override
    def compute_digest(self, key: InputKey, context: ProviderContext) -> str:
        return compute_handle_digest(context.get_graph(key.name))


class _LazyImportProvider(InputProvider):
    """Whether a variable is a lazy import of a certain target, or the result of one."""

    @override
    def compute_digest(self, key: InputKey, context: ProviderContext) -> str:
        variable_name, module, attributes = LazyImportInput.from_key(key)
        target = lazy_imports.LazyTarget(module, attributes)
        value = context.scopes.get_value(variable_name)
        if lazy_imports.is_proxy(value):
            return str(lazy_imports.get_target(value) == target)
        loaded = lazy_imports.get_loaded_target(target.find_loaded())
        return str(value is not UNBOUND and unwrap_hooked(value) is unwrap_hooked(loaded))

    @override
    def describe(self, key: InputKey) -> str:
        return f"`{format_variable_name(LazyImportInput.from_key(key).variable_name)}`"

    @override
    def matches_ignore(self, key: InputKey, pattern: str) -> bool:
        return _matches_name(LazyImportInput.from_key(key).variable_name, pattern)

    @override
    def get_required_module(self, key: InputKey) -> str | None:
        scope, _ = split_variable_name(LazyImportInput.from_key(key).variable_name)
        return _get_scope_module(scope)


class _ScopeNamesProvider(InputProvider):
    """The set of variable names in a scope."""

    @override
    def compute_digest(self, key: InputKey, context: ProviderContext) -> str:
        return context.get_names_digest(key.name)

    @override
    def describe(self, key: InputKey) -> str:
        return "the set of variables" if key.name == NOTEBOOK_SCOPE else f"`{key.name}`"

    @override
    def get_required_module(self, key: InputKey) -> str | None:
        return _get_scope_module(key.name)


class _FileProvider(_DerivedProvider):
    """The contents of a file. It is also the base of the other inputs on disk."""

    is_on_disk = True
    is_machine_specific = True

    @override
    def compute_digest(self, key: InputKey, context: ProviderContext) -> str:
        return context.files.compute_file_digest(key.name)

    @override
    def matches_ignore(self, key: InputKey, pattern: str) -> bool:
        return _matches_path(key.name, pattern)


class _FilePresenceProvider(_FileProvider):
    """Whether a path exists."""

    @override
    def compute_digest(self, key: InputKey, context: ProviderContext) -> str:
        return context.files.compute_presence_digest(key.name)


class _SymlinkProvider(_FileProvider):
    """The target of a symbolic link."""

    @override
    def compute_digest(self, key: InputKey, context: ProviderContext) -> str:
        return context.files.compute_symlink_digest(key.name)

    @override
    def describe(self, key: InputKey) -> str:
        return f"the link {key.name}"


class _ModificationTimeProvider(_FileProvider):
    """The modification time of a path."""

    @override
    def compute_digest(self, key: InputKey, context: ProviderContext) -> str:
        return context.files.compute_mtime_digest(key.name)

    @override
    def describe(self, key: InputKey) -> str:
        return f"the time of {key.name}"


class _FileModeProvider(_FileProvider):
    """The permission bits of a path."""

    @override
    def compute_digest(self, key: InputKey, context: ProviderContext) -> str:
        return context.files.compute_mode_digest(key.name)

    @override
    def describe(self, key: InputKey) -> str:
        return f"the mode of {key.name}"


class _FileStatusProvider(_FileProvider):
    """The status of a file, or of the files in a directory, which `description` puts into words."""

    def __init__(self, description: str) -> None:
        self._description = description

    @override
    def compute_digest(self, key: InputKey, context: ProviderContext) -> str:
        return context.files.compute_status_digest(key)

    @override
    def describe(self, key: InputKey) -> str:
        return f"{self._description} {key.name}"


class _ListingProvider(_FileProvider):
    """The names in a directory."""

    @override
    def compute_digest(self, key: InputKey, context: ProviderContext) -> str:
        return context.files.compute_listing_digest(key.name)

    @override
    def describe(self, key: InputKey) -> str:
        return f"the list of files in {key.name}"


class _GlobProvider(_FileProvider):
    """The paths that a pattern matches."""

    @override
    def compute_digest(self, key: InputKey, context: ProviderContext) -> str:
        return compute_names_digest(context.files.list_matches(GlobPattern.from_key(key)))

    @override
    def describe(self, key: InputKey) -> str:
        return f"the list of {GlobPattern.from_key(key).text}"

    @override
    def matches_ignore(self, key: InputKey, pattern: str) -> bool:
        return _matches_path(GlobPattern.from_key(key).text, pattern)


class _AppendedRangeProvider(InputProvider):
    """The bytes that a call appended to a file."""

    is_machine_specific = True

    @override
    def compute_digest(self, key: InputKey, context: ProviderContext) -> str:
        start, end, path = AppendedRangeInput.from_key(key)
        return context.files.compute_range_digest(path, start, end)

    @override
    def describe(self, key: InputKey) -> str:
        return AppendedRangeInput.from_key(key).path

    @override
    def matches_ignore(self, key: InputKey, pattern: str) -> bool:
        return _matches_path(AppendedRangeInput.from_key(key).path, pattern)


class _EnvironmentProvider(_DerivedProvider):
    """The value of an environment variable, or the set of their names."""

    is_machine_specific = True

    @override
    def compute_digest(self, key: InputKey, context: ProviderContext) -> str:
        value = process.get_environment_value(os.environ, key.name)
        return context.compute_text_digest(value, set())

    @override
    def describe(self, key: InputKey) -> str:
        return "the environment" if key.name == ALL_ENVIRONMENT_NAMES else f"${key.name}"


class _LibraryEnvironmentProvider(_EnvironmentProvider):
    """The values of environment variables that a library or a program may read."""

    is_machine_specific = False  # It depends on the notebook's cells, which a worker lacks.

    @override
    def compute_digest(self, key: InputKey, context: ProviderContext) -> str:
        value = EnvironmentInput.from_key(key).format_values(os.environ, context.scopes.notebook)
        return context.compute_text_digest(value, set())

    @override
    def describe(self, key: InputKey) -> str:
        return super().describe(key._replace(name=EnvironmentInput.from_key(key).pattern))

    @override
    def matches_ignore(self, key: InputKey, pattern: str) -> bool:
        name, package, _ = EnvironmentInput.from_key(key)
        return pattern in (name, package)


class _SecretProvider(_DerivedProvider):
    """The secrets that come from one source."""

    @override
    def compute_digest(self, key: InputKey, context: ProviderContext) -> str:
        registry = context.secrets
        values = (
            secret for secret in registry.external_secrets if registry.sources[secret] == key.name
        )
        return compute_secret_digest("\0".join(sorted(values)))

    @override
    def describe(self, key: InputKey) -> str:
        return f"the secret {format_variable_name(key.name)}".strip()


class _ProcessProvider(InputProvider):
    """`sys.path`, `sys.argv` or the working directory."""

    @override
    def compute_digest(self, key: InputKey, context: ProviderContext) -> str:
        if key == process.SYS_PATH_KEY:
            return process.compute_sys_path_digest(sys.path, os.getcwd())
        if key == process.SYS_ARGV_KEY:
            return process.compute_argv_digest(sys.argv)
        return compute_names_digest([os.getcwd()])

    @override
    def describe(self, key: InputKey) -> str:
        return "the working directory" if key == process.WORKING_DIRECTORY_KEY else key.name


class _FirstImportProvider(_DerivedProvider):
    """Whether a local module has yet to be imported, so that importing it runs its code."""

    @override
    def compute_digest(self, key: InputKey, context: ProviderContext) -> str:
        return str(key.name not in sys.modules)

    @override
    def describe(self, key: InputKey) -> str:
        return f"whether `{key.name}`, which sets a seed, is already imported"


class _PackageProvider(InputProvider):
    """The version of a package or of Python."""

    @override
    def compute_digest(self, key: InputKey, context: ProviderContext) -> str:
        return packages.get_package_version(key.name)

    @override
    def describe(self, key: InputKey) -> str:
        return f"the version of {key.name}"

    @override
    def get_required_module(self, key: InputKey) -> str | None:
        return None if key.name == packages.PYTHON else key.name


class _DatabaseProvider(InputProvider):
    """The contents of DuckDB's default connection."""

    @override
    def compute_digest(self, key: InputKey, context: ProviderContext) -> str:
        duckdb = sys.modules.get("duckdb")
        return context.compute_fingerprint(duckdb.default_connection()) if duckdb else ""

    @override
    def get_required_module(self, key: InputKey) -> str | None:
        return "duckdb"


class _DateProvider(InputProvider):
    """The calendar date."""

    @override
    def compute_digest(self, key: InputKey, context: ProviderContext) -> str:
        return process.format_date(key, time.time())

    @override
    def describe(self, key: InputKey) -> str:
        return "the date"

    @override
    def matches_ignore(self, key: InputKey, pattern: str) -> bool:
        return pattern == "date"


class _SettingProvider(_DerivedProvider):
    """The settings of a library that differ from their defaults."""

    @override
    def compute_digest(self, key: InputKey, context: ProviderContext) -> str:
        setting = SettingInput.from_key(key)
        if setting.group not in SETTING_GROUPS:  # A later release stored it.
            return ""
        overrides = SETTING_GROUPS[setting.group].read_overrides()
        return setting.compute_digest(overrides, context.compute_fingerprint)

    @override
    def describe(self, key: InputKey) -> str:
        group = SETTING_GROUPS.get(SettingInput.from_key(key).group)
        return group.description if group else key.name

    @override
    def matches_ignore(self, key: InputKey, pattern: str) -> bool:
        return _matches_name(SettingInput.from_key(key).group, pattern)


class _LibraryStatementsProvider(_DerivedProvider):
    """The effects of the notebook's earlier statements on a package."""

    @override
    def compute_digest(self, key: InputKey, context: ProviderContext) -> str:
        return compute_statements_digest(key, context.scopes.notebook)

    @override
    def describe(self, key: InputKey) -> str:
        package = StatementsInput.from_key(key).package
        if package == SUBCLASSES_NAME:
            return "the set of subclasses"
        return f"the configuration of {package}"

    @override
    def matches_ignore(self, key: InputKey, pattern: str) -> bool:
        return pattern == StatementsInput.from_key(key).package


class _LibraryValuesProvider(_DerivedProvider):
    """The differences between the global state of a package and its state after import."""

    @override
    def compute_digest(self, key: InputKey, context: ProviderContext) -> str:
        values_input = ValuesInput.from_key(key)
        return values_input.compute_digest(read_overrides(values_input.package, context.secrets))

    @override
    def describe(self, key: InputKey) -> str:
        return f"the configuration of {ValuesInput.from_key(key).package}"

    @override
    def matches_ignore(self, key: InputKey, pattern: str) -> bool:
        return pattern == ValuesInput.from_key(key).package


class _UnconfiguredPackagesProvider(InputProvider):
    """Which of the packages that a run's libraries used are configured."""

    @override
    def compute_digest(self, key: InputKey, context: ProviderContext) -> str:
        return UnconfiguredInput.from_key(key).compute_digest(context.scopes.notebook)

    @override
    def describe(self, key: InputKey) -> str:
        names = UnconfiguredInput.from_key(key).list_configured(vars(sys.modules[NOTEBOOK_SCOPE]))
        return f"the configuration of {format_list(names) or 'other libraries'}"

    @override
    def matches_ignore(self, key: InputKey, pattern: str) -> bool:
        return False  # A package that is configured gets inputs of its own, which can be ignored.


class _OpenFiguresProvider(_DerivedProvider):
    """Whether pyplot has no open figure."""

    @override
    def compute_digest(self, key: InputKey, context: ProviderContext) -> str:
        return str(not list_open_figures())

    @override
    def describe(self, key: InputKey) -> str:
        return "the set of open figures"

    @override
    def matches_ignore(self, key: InputKey, pattern: str) -> bool:
        return pattern == "matplotlib"


class _RandomStateProvider(_DerivedProvider):
    """The state of a global random generator."""

    @override
    def compute_digest(self, key: InputKey, context: ProviderContext) -> str:
        return GENERATORS[key.name].compute_state_digest()

    @override
    def describe(self, key: InputKey) -> str:
        return f"the random state of {key.name}"

    @override
    def matches_ignore(self, key: InputKey, pattern: str) -> bool:
        return pattern in ("random", key.name)

    @override
    def propagates_to_caller(self, digest: str) -> bool:
        # A hit advances a seeded generator, which the enclosing tracker sees.
        return digest == UNSEEDED_DIGEST


class _RandomSeedProvider(_RandomStateProvider):
    """The last seed of a global random generator."""

    @override
    def compute_digest(self, key: InputKey, context: ProviderContext) -> str:
        return GENERATORS[key.name].compute_seed_digest()

    @override
    def describe(self, key: InputKey) -> str:
        return f"the seed of {key.name}"

    @override
    def propagates_to_caller(self, digest: str) -> bool:
        return True


class _NativeSeedsProvider(InputProvider):
    """Which of some packages have a seeded generator whose state cannot be read."""

    @override
    def compute_digest(self, key: InputKey, context: ProviderContext) -> str:
        packages = find_seeded_packages(context.scopes.notebook, key.name.split())
        return " ".join(sorted(packages)) or UNSEEDED_DIGEST

    @override
    def describe(self, key: InputKey) -> str:
        return f"the seed of {' or '.join(key.name.split())}"

    @override
    def matches_ignore(self, key: InputKey, pattern: str) -> bool:
        return pattern == "random"


class _CheckpointProvider(InputProvider):
    """The versions, and their statuses, that `nbcheckpoint.load` chooses from."""

    @override
    def compute_digest(self, key: InputKey, context: ProviderContext) -> str:
        return compute_names_digest(
            f"{version.id} {version.status}"
            for row in list_rows(fetch_view_for_name(context.store, None, key.name))
            for version in row.versions
            if key.name in (row.name, version.id)
        )

    @override
    def describe(self, key: InputKey) -> str:
        return f"the checkpoint {key.name}"


class _StepVersionProvider(InputProvider):
    """Whether a version of a step is still valid, and which of its calls was last invalidated."""

    @override
    def compute_digest(self, key: InputKey, context: ProviderContext) -> str:
        series, version_id, _ = StepVersionInput.from_key(key)
        versions = context.store.list_versions(series)  # They share their marks.
        if not versions:
            return TRUE_DIGEST
        if version_id in versions[0].marks.get_hidden_ids(context.notebook):
            return str(False)
        return compute_step_digest(versions[0].marks, version_id)

    @override
    def describe(self, key: InputKey) -> str:
        return f"the step {StepVersionInput.from_key(key).step_name}"


class _ExpiryProvider(InputProvider):
    """Whether the result of a step's call has not expired."""

    @override
    def compute_digest(self, key: InputKey, context: ProviderContext) -> str:
        return str(time.time() < ExpiryInput.from_key(key).expires_at)

    @override
    def describe(self, key: InputKey) -> str:
        return f"the age of a call of {ExpiryInput.from_key(key).step_name}"


class _MigrationProvider(InputProvider):
    """Whether the migration that produced the values is unedited."""

    @override
    def compute_digest(self, key: InputKey, context: ProviderContext) -> str:
        return str(migrations.is_migration_unchanged(key, context.secrets))

    @override
    def describe(self, key: InputKey) -> str:
        return f"the migration of {MigrationInput.from_key(key).name}"


class _MarkerProvider(_DerivedProvider):
    """An input whose digest cannot be computed from its key. Its provider returns an empty one."""

    def __init__(self, description: str | None = None) -> None:
        self._description = description

    @override
    def compute_digest(self, key: InputKey, context: ProviderContext) -> str:
        return ""

    @override
    def describe(self, key: InputKey) -> str:
        return self._description or key.name


class _OccurrenceProvider(_DerivedProvider):
    """A mark on a call whose equal calls are numbered. The lookup of the step interprets it."""

    @override
    def compute_digest(self, key: InputKey, context: ProviderContext) -> str:
        return str(True)

    @override
    def describe(self, key: InputKey) -> str:
        return "its number among equal calls"

    @override
    def matches_ignore(self, key: InputKey, pattern: str) -> bool:
        return False


class _DeclaredDependencyProvider(_MarkerProvider):
    """A pattern of `--depends`. The files that it matches are separate inputs."""

    @override
    def matches_ignore(self, key: InputKey, pattern: str) -> bool:
        return False


PROVIDERS: dict[InputKind, InputProvider] = {
    InputKind.VARIABLE: _VariableProvider(),
    InputKind.PART: _PartProvider(),
    InputKind.ARGUMENT_PATH: _MarkerProvider(),
    InputKind.LAZY_IMPORT: _LazyImportProvider(),
    InputKind.FUNCTION_CACHE: _FunctionCacheProvider(),
    InputKind.HANDLES: _HandlesProvider(),
    InputKind.SCOPE_NAMES: _ScopeNamesProvider(),
    # Its digest depends on the set of input variables: see `compute_aliasing_digest`.
    InputKind.ALIASING: _MarkerProvider("which inputs are the same object"),
    InputKind.FILE: _FileProvider(),
    InputKind.WRITTEN_FILE: _FileProvider(),
    InputKind.FILE_PRESENCE: _FilePresenceProvider(),
    InputKind.SYMLINK: _SymlinkProvider(),
    InputKind.MODIFICATION_TIME: _ModificationTimeProvider(),
    InputKind.FILE_MODE: _FileModeProvider(),
    InputKind.FILE_STATUS: _FileStatusProvider("the sizes or modes at"),
    InputKind.FILE_TIMES: _FileStatusProvider("the sizes or times at"),
    InputKind.TREE_STATUS: _FileStatusProvider("the files below"),
    InputKind.LISTING: _ListingProvider(),
    InputKind.GLOB: _GlobProvider(),
    InputKind.APPENDED_RANGE: _AppendedRangeProvider(),
    InputKind.DECLARED_DEPENDENCY: _DeclaredDependencyProvider(),
    InputKind.ENVIRONMENT: _EnvironmentProvider(),
    InputKind.LIBRARY_ENVIRONMENT: _LibraryEnvironmentProvider(),
    InputKind.SECRET: _SecretProvider(),
    InputKind.PROCESS: _ProcessProvider(),
    InputKind.FIRST_IMPORT: _FirstImportProvider(),
    InputKind.PACKAGE: _PackageProvider(),
    InputKind.DATABASE: _DatabaseProvider(),
    InputKind.DATE: _DateProvider(),
    InputKind.SETTING: _SettingProvider(),
    InputKind.LIBRARY_STATEMENTS: _LibraryStatementsProvider(),
    InputKind.LIBRARY_VALUES: _LibraryValuesProvider(),
    InputKind.UNCONFIGURED_PACKAGES: _UnconfiguredPackagesProvider(),
    InputKind.OPEN_FIGURES: _OpenFiguresProvider(),
    InputKind.RANDOM_STATE: _RandomStateProvider(),
    InputKind.RANDOM_SEED: _RandomSeedProvider(),
    InputKind.NATIVE_SEEDS: _NativeSeedsProvider(),
    InputKind.CHECKPOINT: _CheckpointProvider(),
    InputKind.STEP_VERSION: _StepVersionProvider(),
    InputKind.EXPIRY: _ExpiryProvider(),
    InputKind.MIGRATION: _MigrationProvider(),
    InputKind.OCCURRENCE: _OccurrenceProvider(),
    InputKind.WORKER: _MarkerProvider("whether it runs in a worker process"),
    InputKind.UNKNOWN: _MarkerProvider(),
}


def compute_step_digest(marks: Marks, version_id: str) -> str:
    """Return the digest of the `STEP_VERSION` input for `version_id`, whose series has `marks`."""
    if version_id in marks.invalidated_ids:
        return str(False)
    return " ".join([TRUE_DIGEST, *marks.list_call_invalidations(version_id)[-1:]])


def get_provider(kind: InputKind) -> InputProvider:
    """Return the provider of `kind`."""
    return PROVIDERS[kind]


def describe_input(key: InputKey) -> str:
    """Return a noun phrase for the input `key`."""
    return PROVIDERS[key.kind].describe(key)


def describe_inputs(keys: Iterable[InputKey]) -> str:
    """Return a short list of the inputs `keys` for a status line, or "" if there are none."""
    return format_list(dict.fromkeys(map(describe_input, keys)))


def is_ignored(key: InputKey, ignore: Sequence[str]) -> bool:
    """Return whether one of the `ignore` patterns excludes the input `key`.

    A pattern is a variable, a module, a package, a file, a directory, a glob pattern, `date`
    or `random`.
    """
    if not ignore:
        return False
    provider = PROVIDERS[key.kind]
    return any(provider.matches_ignore(key, pattern) for pattern in ignore)


def is_variable_ignored(variable_name: str, ignore: Sequence[str]) -> bool:
    """Return whether one of the `ignore` patterns excludes the variable `variable_name`."""
    return bool(ignore) and is_ignored(make_variable_key(variable_name), ignore)


def get_required_module(key: InputKey) -> str | None:
    """Return the module that must be imported before the input `key` can be read."""
    return PROVIDERS[key.kind].get_required_module(key)


def is_on_disk(key: InputKey) -> bool:
    """Return whether the input `key` is a path or a glob pattern."""
    return PROVIDERS[key.kind].is_on_disk


def is_machine_specific(key: InputKey) -> bool:
    """Return whether the input `key` must be read in the process that runs a call."""
    return PROVIDERS[key.kind].is_machine_specific


def _get_scope_module(scope: str) -> str | None:
    return None if scope in (NOTEBOOK_SCOPE, CALL_SCOPE) else scope


def _matches_name(name: str, pattern: str) -> bool:
    """Return whether `pattern` is `name`, with or without its `$`, or a module that contains it."""
    return pattern in (name, name.lstrip("$")) or name.startswith(f"{pattern}.")


def _matches_path(path: str, pattern: str) -> bool:
    """Return whether `pattern` is `path`, an ancestor directory, or a glob that matches it."""
    path = os.path.abspath(os.path.expanduser(path))
    pattern = os.path.abspath(os.path.expanduser(pattern))
    return f"{path}{os.sep}".startswith(pattern + os.sep) or fnmatch(path, pattern)
