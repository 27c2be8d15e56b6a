"""Settings, from `NBCHECKPOINT_*` variables or else `[tool.nbcheckpoint]` in a pyproject.toml."""

import os
import re
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple
lazy import tomllib

from nbcheckpoint.errors import CheckpointError
from nbcheckpoint.formatting import (
    find_closest_match,
    format_list,
    format_size,
    format_suggestion,
    parse_duration,
    parse_size,
)

STORE_DIRECTORY_NAME = ".nbcheckpoint"
MAX_PYPROJECT_BYTES = 1 << 20

_VARIABLE_PREFIX = "NBCHECKPOINT_"
_TRUE_VALUES = ("1", "true", "yes", "on")
_FALSE_VALUES = ("", "0", "false", "no", "off")
_NONE_VALUES = ("none", "off", "never")
_ENVIRONMENT_ONLY_SETTINGS = ("SECRET", "FORCE", "DISABLE", "AUTOCACHE")

# The path, size, mtime and ctime of a pyproject.toml.
type _FileSignature = tuple[str, int, int, int]


class CallCaching(StrEnum):
    """Which calls of undecorated functions a checkpointed cell caches."""

    ALL = "all"  # the slow and the paid ones
    PAID = "paid"  # those that use the network or `spend`
    NONE = "none"


class StatusMode(StrEnum):
    """Which status lines stay in a notebook."""

    NORMAL = "normal"  # all
    QUIET = "quiet"  # only warnings, and those of cells that failed


@dataclass(frozen=True)
class Settings:
    """The settings of one store.

    Attributes:
        store_directory: The root directory of the store.
        remote: A URL, which may contain a password, or an absolute path. Empty for no remote.
        max_size: The size limit of the store, in bytes.
        max_age: The seconds after which an unused old version is deleted, or None for no limit.
        remote_subdirectory: The key prefix that separates stores which get their remote from the
            same pyproject.toml.
        cache_calls: Which calls a checkpointed cell caches.
        autocache_min_duration: The seconds for which an unmarked cell must run to be saved.
        status: Which status lines stay in a notebook.
    """

    store_directory: Path = Path(STORE_DIRECTORY_NAME)
    remote: str = field(default="", repr=False)
    max_size: int = 10 * 10**9
    max_age: float | None = None
    remote_subdirectory: str = ""
    cache_calls: CallCaching = CallCaching.ALL
    autocache_min_duration: float = 1.0
    status: StatusMode = StatusMode.NORMAL


DEFAULT_SETTINGS = Settings()


class _RawSetting(NamedTuple):
    """The unparsed value of a setting."""

    text: str
    base_directory: Path  # for relative paths: that of the pyproject.toml, or else the notebook's
    origin: str  # the variable or the key, for error messages


class _SettingParser(NamedTuple):
    """The field of `Settings` that a setting fills, and the parser of its text."""

    field_name: str
    parse: Callable[[str, Path], object]


def get_string_setting(name: str) -> str:
    """Return the variable `NBCHECKPOINT_<name>`, stripped, or an empty string if it is unset."""
    return os.environ.get(_VARIABLE_PREFIX + name, "").strip()


def get_boolean_setting(name: str) -> bool:
    """Return whether `NBCHECKPOINT_<name>` is on; raise `CheckpointError` for other text."""
    value = get_string_setting(name).lower()
    if value not in _TRUE_VALUES + _FALSE_VALUES:
        raise CheckpointError(
            f"{_VARIABLE_PREFIX}{name} is {value!r}, which is neither on nor off. Set it to 1 or 0."
        )
    return value in _TRUE_VALUES


def read_settings(directory: Path) -> Settings:
    """Return the current settings for the notebooks and scripts in `directory`.

    Raises:
        CheckpointError: A setting is misspelled or has an invalid value.
    """
    absolute_directory = os.path.abspath(directory)
    signatures = []
    for path in _list_pyproject_paths(absolute_directory):
        if os.access(path, os.R_OK):
            stat = os.stat(path)
            signatures.append((path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    # The variable count invalidates the cache when a variable is added, as it may be misspelled.
    environment_key = (tuple(map(get_string_setting, _PARSERS)), len(os.environ))
    return _load_settings(absolute_directory, tuple(signatures), environment_key)


def _parse_path(text: str, base_directory: Path) -> Path:
    return Path(os.path.abspath(base_directory / os.path.expanduser(os.path.expandvars(text))))


def _parse_remote(text: str, base_directory: Path) -> str:
    if text.lower() in _NONE_VALUES:
        return ""
    is_url = re.match(r"[\w+.-]{2,}:", text)  # A single letter before the colon is a drive.
    return text if is_url else str(_parse_path(text, base_directory))


def _parse_seconds(text: str, _base_directory: Path) -> float:
    """Return the seconds in `text`, which is a duration or a plain number of seconds."""
    return float(text) if re.fullmatch(r"[0-9]*\.?[0-9]+", text) else parse_duration(text)


def _parse_max_age(text: str, _base_directory: Path) -> float | None:
    return None if text.lower() in _NONE_VALUES else parse_duration(text)


def _parse_choice(choices: type[StrEnum], text: str, _base_directory: Path) -> StrEnum:
    if text.lower() not in choices:
        *first_choices, last_choice = choices
        raise CheckpointError(
            f"{text!r} is not a choice. Use {', '.join(first_choices)} or {last_choice}."
        )
    return choices(text.lower())


_PARSERS = {
    "DIR": _SettingParser("store_directory", _parse_path),
    "REMOTE": _SettingParser("remote", _parse_remote),
    "MAX_SIZE": _SettingParser("max_size", lambda text, _: parse_size(text)),
    "MAX_AGE": _SettingParser("max_age", _parse_max_age),
    "CACHE_CALLS": _SettingParser("cache_calls", partial(_parse_choice, CallCaching)),
    "AUTOCACHE_MIN_DURATION": _SettingParser("autocache_min_duration", _parse_seconds),
    "STATUS": _SettingParser("status", partial(_parse_choice, StatusMode)),
}


@lru_cache(maxsize=64)
def _list_pyproject_paths(directory: str) -> list[str]:
    """Return the paths at which a pyproject.toml would apply to `directory`, nearest first."""
    return [str(base / "pyproject.toml") for base in (Path(directory), *Path(directory).parents)]


@lru_cache(maxsize=64)
def _load_settings(
    directory: str, signatures: tuple[_FileSignature, ...], _environment_key: object
) -> Settings:
    """Parse the settings for `directory`. `_environment_key` is only part of the cache key."""
    _validate_variable_names()
    tables = (_read_project_settings(Path(path)) for path, *_ in signatures)
    raw_settings = next(filter(None, tables), {})
    fields: dict[str, Any] = {"store_directory": Path(directory, STORE_DIRECTORY_NAME)}
    # Only the file decides the subdirectory, because variables may differ between machines.
    if "REMOTE" in raw_settings and "DIR" not in raw_settings:
        relative_path = Path(directory).relative_to(raw_settings["REMOTE"].base_directory)
        fields["remote_subdirectory"] = "/".join(relative_path.parts)
    for name in _PARSERS:
        if text := get_string_setting(name):
            raw_settings[name] = _RawSetting(text, Path(directory), _VARIABLE_PREFIX + name)
    for name, setting in raw_settings.items():
        if not setting.text:
            continue
        parser = _PARSERS[name]
        try:
            fields[parser.field_name] = parser.parse(setting.text, setting.base_directory)
        except CheckpointError as error:
            raise CheckpointError(f"{setting.origin} is invalid: {error}") from None
    return Settings(**fields)


def _validate_variable_names() -> None:
    """Raise for a misspelled `NBCHECKPOINT_*` variable, and warn of an unknown one."""
    known_names = (*_PARSERS, *_ENVIRONMENT_ONLY_SETTINGS)
    for variable in os.environ:
        if not variable.upper().startswith(_VARIABLE_PREFIX):
            continue
        name = variable.upper().removeprefix(_VARIABLE_PREFIX)
        if name in known_names and variable.isupper():
            continue
        if match := find_closest_match(name, known_names):
            raise CheckpointError(
                f"{variable} is not a setting. Did you mean {_VARIABLE_PREFIX}{match}?"
            )
        # Not an error, because Kubernetes sets such variables for a service named nbcheckpoint.
        warnings.warn(
            f"{variable} is not a setting, and is ignored. {_format_known_settings(known_names)}",
            stacklevel=1,
        )


def _read_project_settings(path: Path) -> dict[str, _RawSetting]:
    """Return the settings in the pyproject.toml at `path`, by upper-case name."""
    raw_settings = {}
    for key, value in _read_tool_table(path).items():
        name = key.upper().replace("-", "_")
        origin = f"`{key}` in {path}"
        if name in _ENVIRONMENT_ONLY_SETTINGS:
            raise CheckpointError(
                f"{origin} cannot be set in a file. Set {_VARIABLE_PREFIX}{name} instead."
            )
        if name not in _PARSERS:
            known_keys = list(map(str.lower, _PARSERS))
            hint = format_suggestion(key, known_keys) or f" {_format_known_settings(known_keys)}"
            raise CheckpointError(f"{origin} is not a setting.{hint}")
        is_seconds = type(value) is float and _PARSERS[name].parse is _parse_seconds
        if type(value) not in (str, int) and not is_seconds:
            raise CheckpointError(f"{origin} is not a string. Put its value in quotes.")
        text = str(value).strip()
        if re.search(r"[\x00-\x1f]", text):
            raise CheckpointError(
                f"{origin} has a control character, because a backslash between double quotes "
                "starts an escape sequence in TOML. Use single quotes."
            )
        raw_settings[name] = _RawSetting(text, path.parent, origin)
    return raw_settings


def _read_tool_table(path: Path) -> dict[str, object]:
    """Return the `[tool.nbcheckpoint]` table of the file at `path`, or an empty dict."""
    if path.stat().st_size > MAX_PYPROJECT_BYTES:
        raise CheckpointError(
            f"{path} is larger than the limit of {format_size(MAX_PYPROJECT_BYTES)}, so the "
            "settings cannot be read. Move its data to another file."
        )
    content = path.read_bytes().decode("utf-8-sig", "replace") if path.is_file() else ""
    if "nbcheckpoint" not in content:  # Most projects need not import tomllib.
        return {}
    try:
        return dict(tomllib.loads(content).get("tool", {}).get("nbcheckpoint", {}))
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        if "tool.nbcheckpoint" not in content:  # The file has no settings for nbcheckpoint.
            return {}
        raise CheckpointError(
            f"[tool.nbcheckpoint] in {path} cannot be read ({error}). Fix the syntax error."
        ) from None


def _format_known_settings(names: Iterable[str]) -> str:
    return f"The settings are {format_list(names, max_items=None)}."
