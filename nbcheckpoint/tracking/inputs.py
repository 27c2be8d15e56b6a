"""Typed keys for the inputs of a checkpoint, and their conversion from and to stored labels.

A manifest stores an input as the label `kind:name`. Only this module knows that syntax.
"""

from collections.abc import Iterable, Mapping
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple, Self

from nbcheckpoint.serialization.parts import is_part_name, split_part_name

# The digest of a variable or environment variable that does not exist.
UNDEFINED_DIGEST = "undefined"
# The digest of an input that is a condition, while the condition holds.
TRUE_DIGEST = str(True)
# Keys are cached, because each call of a step creates the same few again.
_MAX_CACHED_KEYS = 1024


class InputKind(StrEnum):
    """The category of an input. Each value is the prefix of the stored labels."""

    VARIABLE = "variable"
    PART = "part"  # a key, column or attribute, which is compared in place of its variable
    ARGUMENT_PATH = "selects"  # records which part of an argument a call's key covers
    LAZY_IMPORT = "lazy"  # a variable that holds an unresolved lazy import
    FUNCTION_CACHE = "cache"  # the contents of the `lru_cache`s that a variable reaches
    HANDLES = "handles"  # the state of the locks, pools and progress bars in a variable
    SCOPE_NAMES = "names"  # the set of variable names in a scope
    ALIASING = "sharing"  # which of the input variables share objects
    FILE = "file"
    WRITTEN_FILE = "wrote"
    FILE_PRESENCE = "present"
    SYMLINK = "link"
    MODIFICATION_TIME = "modified"
    FILE_MODE = "mode"
    FILE_STATUS = "status"  # the size and mode of a file, or of each file in a directory
    FILE_TIMES = "times"  # the same, with the modification times
    TREE_STATUS = "tree"  # the same as `FILE_TIMES`, for all files below a directory
    LISTING = "listing"
    GLOB = "glob"
    APPENDED_RANGE = "appended"
    DECLARED_DEPENDENCY = "depends"  # a pattern of `--depends`
    ENVIRONMENT = "environment"
    LIBRARY_ENVIRONMENT = "assigned"  # the environment variables that third-party code may read
    SECRET = "secret"
    PROCESS = "process"  # `sys.path`, `sys.argv` or the working directory
    FIRST_IMPORT = "unimported"  # a local module that seeds a generator when it is imported
    PACKAGE = "package"
    DATABASE = "database"
    DATE = "date"  # the calendar date, in local time or in UTC
    SETTING = "setting"  # a group of a library's settings
    LIBRARY_STATEMENTS = "library"  # the earlier statements that changed a package
    LIBRARY_VALUES = "globals"  # how the global state of a package differs from its baseline
    UNCONFIGURED_PACKAGES = "unconfigured"  # nothing has changed the packages that libraries use
    OPEN_FIGURES = "figures"  # pyplot has no open figure
    RANDOM_STATE = "random"
    RANDOM_SEED = "seed"
    NATIVE_SEEDS = "seeded"  # which of some packages have a seeded generator of their own
    CHECKPOINT = "checkpoint"  # read with `nbcheckpoint.load`
    STEP_VERSION = "step"
    EXPIRY = "until"
    MIGRATION = "migration"
    OCCURRENCE = "occurrence"  # equal calls are numbered; see `steps.occurrence`
    WORKER = "worker"  # the call ran in a worker process, and its side effects stayed there
    UNKNOWN = "unknown"  # never stored: the key's name is the whole label


_KINDS_BY_PREFIX = {kind.value: kind for kind in InputKind if kind is not InputKind.UNKNOWN}


class InputKey(NamedTuple):
    """The identity of an input: its `kind`, and a `name` whose meaning depends on the kind."""

    kind: InputKind
    name: str

    @classmethod
    @lru_cache(maxsize=_MAX_CACHED_KEYS)
    def parse(cls, label: str) -> Self:
        """Return the key that the stored `label` denotes."""
        prefix, separator, name = label.partition(":")
        if separator and prefix in _KINDS_BY_PREFIX:
            # This avoids the generated `__new__`, which is a Python function.
            return tuple.__new__(cls, (_KINDS_BY_PREFIX[prefix], name))
        return cls(InputKind.UNKNOWN, label)

    @property
    def label(self) -> str:
        """The string that a manifest stores for this key."""
        return self.name if self.kind is InputKind.UNKNOWN else ":".join(self)


# The digest of each input.
type Inputs = dict[InputKey, str]

ALIASING_KEY = InputKey(InputKind.ALIASING, "")
WORKER_KEY = InputKey(InputKind.WORKER, "")


@lru_cache(maxsize=_MAX_CACHED_KEYS)
def make_variable_key(variable_name: str) -> InputKey:
    """Return the key of the variable, or the part of one, that `variable_name` names."""
    kind = InputKind.PART if is_part_name(variable_name) else InputKind.VARIABLE
    return InputKey(kind, variable_name)


def get_whole_key(key: InputKey) -> InputKey:
    """Return the key of the variable of which `key` is a part, or else `key` itself."""
    return make_variable_key(split_part_name(key.name)[0]) if key.kind is InputKind.PART else key


def is_variable_input(key: InputKey) -> bool:
    """Return whether reading the input `key` traverses a variable, or a part of one."""
    return key.kind in (
        InputKind.VARIABLE,
        InputKind.PART,
        InputKind.FUNCTION_CACHE,
        InputKind.HANDLES,
    )


def parse_keys(labels: Iterable[str]) -> list[InputKey]:
    """Return the key of each of the stored `labels`."""
    return list(map(InputKey.parse, labels))


def format_keys(keys: Iterable[InputKey]) -> list[str]:
    """Return the stored label of each of `keys`."""
    return [key.label for key in keys]


def parse_inputs(labels: Mapping[str, str]) -> Inputs:
    """Convert a manifest's mapping from `labels` to digests into typed inputs."""
    return dict(zip(map(InputKey.parse, labels), labels.values(), strict=True))


def format_inputs(inputs: Mapping[InputKey, str]) -> dict[str, str]:
    """Convert `inputs` into the mapping from labels to digests that a manifest stores."""
    return {key.label: digest for key, digest in inputs.items()}


def select_names(kind: InputKind, keys: Iterable[InputKey]) -> list[str]:
    """Return the names of those `keys` that are of `kind`."""
    return [key.name for key in keys if key.kind is kind]


class LazyImportInput(NamedTuple):
    """The condition that a variable is a lazy import of `attributes` of `module`, or its result."""

    variable_name: str
    module: str
    attributes: tuple[str, ...]

    @classmethod
    def from_key(cls, key: InputKey) -> Self:
        """Return the fields of a key of kind `LAZY_IMPORT`."""
        variable_name, module, *attributes = key.name.split(" ")
        return cls(variable_name, module, tuple(attributes))

    def to_key(self) -> InputKey:
        """Return the key of this input."""
        name = " ".join([self.variable_name, self.module, *self.attributes])
        return InputKey(InputKind.LAZY_IMPORT, name)


class AppendedRangeInput(NamedTuple):
    """The bytes from `start` to `end` that a call appended to a file that keeps growing."""

    start: int
    end: int
    path: str

    @classmethod
    def from_key(cls, key: InputKey) -> Self:
        """Return the fields of a key of kind `APPENDED_RANGE`."""
        start, end, path = key.name.split(" ", 2)
        return cls(int(start), int(end), path)

    def to_key(self) -> InputKey:
        """Return the key of this input."""
        return InputKey(InputKind.APPENDED_RANGE, f"{self.start} {self.end} {self.path}")


class StepVersionInput(NamedTuple):
    """The condition that the version of a step whose result was used is not invalidated."""

    series: str
    version_id: str
    step_name: str

    @classmethod
    def from_key(cls, key: InputKey) -> Self:
        """Return the fields of a key of kind `STEP_VERSION`."""
        return cls(*key.name.split(" ", 2))

    def to_key(self) -> InputKey:
        """Return the key of this input."""
        return InputKey(InputKind.STEP_VERSION, " ".join(self))


class ExpiryInput(NamedTuple):
    """The condition that a result of `step_name`, valid until `expires_at`, has not expired."""

    expires_at: float
    step_name: str

    @classmethod
    def from_key(cls, key: InputKey) -> Self:
        """Return the fields of a key of kind `EXPIRY`."""
        expires_at, _, step_name = key.name.partition(" ")
        return cls(float(expires_at), step_name)

    def to_key(self) -> InputKey:
        """Return the key of this input. The time is zero-padded, so that keys sort by it."""
        return InputKey(InputKind.EXPIRY, f"{self.expires_at:015.3f} {self.step_name}")


class MigrationInput(NamedTuple):
    """The condition that the migration of `name` from `from_version` still has `fingerprint`."""

    from_version: int
    fingerprint: str
    name: str

    @classmethod
    def from_key(cls, key: InputKey) -> Self:
        """Return the fields of a key of kind `MIGRATION`."""
        from_version, fingerprint, name = key.name.split(" ", 2)
        return cls(int(from_version), fingerprint, name)

    def to_key(self) -> InputKey:
        """Return the key of this input."""
        return InputKey(InputKind.MIGRATION, f"{self.from_version} {self.fingerprint} {self.name}")
