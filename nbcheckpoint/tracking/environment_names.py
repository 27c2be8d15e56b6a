"""Finds the names of environment variables in cells, `.env` files and the files of a package."""

import mmap
import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

_ASSIGNMENT_PATTERN = re.compile(
    r"""(?:environ\[|environ\.setdefault\(|'(?:set_)?env', )\s*["'](\w+)(?!\w|["']\](?! *=[^=]))"""
)
_UPDATE_PATTERN = re.compile(r"environ(?:\.update\(|\s*\|=)([^)]*)")
# The name is a variable, so it may be any string or keyword in the cells.
_COMPUTED_ASSIGNMENT_PATTERN = re.compile(
    r"environ(\[[\w.]+\] *=[^=]|(\.update\(|\s*\|= *)[\w.]+(?![\w.=]))"
)
_POSSIBLE_NAME_PATTERN = re.compile(r"""\b[A-Z]\w+(?=["'=])""")
_DOTENV_PATH_PATTERN = re.compile(r"""["']([\w./~-]*\.env\b[\w.-]*)["']""")
_DOTENV_NAME_PATTERN = re.compile(r"(?m)^[ \t]*(?:export +)?(\w+) *=")
# As in `getenv("X")`, `environ["X"]`, `MODE_ENV_VAR = "X"` or `"X" in os.environ`.
_READ_PATTERNS = (
    re.compile(rb"""env[\w.]* ?[\[(=]\s*["']([A-Z][A-Z\d_]+)["'](?!\] = )"""),
    re.compile(rb"""ENV\w* = ["']([A-Z][A-Z\d_]+)["']"""),
    re.compile(rb"""["']([A-Z][A-Z\d_]+)["'] (?:not )?in (?:os\.)?environ"""),
    re.compile(rb"""["'](LC_[A-Z]+|LANG|LANGUAGE)["']"""),
)
_CODE_FILE_PATTERN = re.compile(r"\.(py|so(\.[\d.]+)?|pyd|dll|dylib)$")


class _CellNames(NamedTuple):
    """The matches of the patterns above in the source of one cell."""

    assigned_names: list[str]
    has_computed_name: bool
    possible_names: list[str]
    dotenv_paths: list[str]


def find_notebook_names(sources: Sequence[str]) -> set[str]:
    """Return the variables that the cells `sources` assign, or that a `.env` file defines."""
    names = find_assigned_names(sources)
    paths = {next(filter(os.path.isfile, _list_dotenv_paths(os.getcwd())), "")}
    paths.update(*(_search_cell(source).dotenv_paths for source in sources))
    for path in filter(os.path.isfile, map(os.path.expanduser, paths)):
        with suppress(OSError), open(path, errors="replace") as file:
            names.update(_DOTENV_NAME_PATTERN.findall(file.read()))
    return names


@lru_cache(maxsize=8)
def _list_dotenv_paths(directory: str) -> list[str]:
    """Return the path of `.env` in `directory` and in each of its ancestors, nearest first."""
    return [str(parent / ".env") for parent in Path(directory, ".env").parents]


def find_assigned_names(sources: Sequence[str]) -> set[str]:
    """Return the variables that the cells `sources` assign."""
    cells = list(map(_search_cell, sources))
    names = set[str]().union(*(cell.assigned_names for cell in cells))
    if any(cell.has_computed_name for cell in cells):
        names.update(*(cell.possible_names for cell in cells))
    return names


@lru_cache(maxsize=4096)
def _search_cell(source: str) -> _CellNames:
    update_arguments = " ".join(_UPDATE_PATTERN.findall(source))
    return _CellNames(
        [*_ASSIGNMENT_PATTERN.findall(source), *re.findall(r"\w+", update_arguments)],
        bool(_COMPUTED_ASSIGNMENT_PATTERN.search(source)),
        _POSSIBLE_NAME_PATTERN.findall(source),
        _DOTENV_PATH_PATTERN.findall(source),
    )


def find_package_names(package: str) -> frozenset[str]:
    """Return the variables that the source of the imported modules of `package` reads by name."""
    return _search_modules(package, _get_module_file(package), len(sys.modules))


@lru_cache(maxsize=64)
def _search_modules(package: str, _root_file: str, _module_count: int) -> frozenset[str]:
    prefix = f"{package}."
    names = [package, *(name for name in sys.modules.copy() if name.startswith(prefix))]
    paths = (path for path in map(_get_module_file, names) if path.endswith(".py"))
    return frozenset[str]().union(*map(_search_source, paths))


@lru_cache(maxsize=1 << 14)
def _search_source(path: str) -> frozenset[str]:
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        source = file.read()
        if b"environ" in source or b"getenv" in source or b"LC_" in source:
            matches = (name for pattern in _READ_PATTERNS for name in pattern.findall(source))
            return frozenset(map(bytes.decode, matches))
    return frozenset()


@lru_cache(maxsize=4096)
def is_named_in_source(path: str, name: str) -> bool:
    """Return whether the source file at `path` contains the environment variable `name`."""
    # requests, for example, converts "no_proxy" to upper case.
    spellings = {name, name.lower()} if "_" in name else {name}
    with suppress(OSError), open(path, errors="replace") as file:
        source = file.read()
        patterns = (rf"\b{re.escape(spelling)}\b" for spelling in spellings if spelling in source)
        return any(re.search(pattern, source) for pattern in patterns)
    return False


def is_named_in_package(package: str, name: str) -> bool:
    """Return whether a file near the top of the top-level `package` has `name` as a string."""
    # A lookup precedes the import of a package that the run imports itself.
    spec = None if package in sys.modules else find_spec(package)
    root_file = spec.origin if spec and spec.has_location else _get_module_file(package)
    return _is_named_in_files(root_file or "", name)


@lru_cache(maxsize=4096)
def _is_named_in_files(root_file: str, name: str) -> bool:
    for path in _list_package_files(root_file):
        is_source = path.suffix == ".py"
        if is_source or "_" in name:  # A binary has most single words by chance.
            texts = (f'"{name}"', f"'{name}'") if is_source else (f"{name}\0",)
            with (
                suppress(OSError, ValueError),  # An empty file cannot be mapped.
                open(path, "rb") as file,
                mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
            ):
                has_name = content.find(os.fsencode(name)) >= 0  # This saves a second search.
                if has_name and any(content.find(os.fsencode(text)) >= 0 for text in texts):
                    return True
    return False


@lru_cache(maxsize=256)
def _list_package_files(root_file: str) -> list[Path]:
    """Return the code in the top two levels of the package whose first file is `root_file`."""
    root = Path(root_file)
    paths = [root]
    if root.name == "__init__.py":
        directory = root.parent
        bundled_directory = directory.with_name(f"{directory.name}.libs")
        paths = [*directory.glob("*"), *directory.glob("*/*"), *bundled_directory.glob("*")]
    return [path for path in paths if _CODE_FILE_PATTERN.search(path.name)]


def _get_module_file(module_name: str) -> str:
    """Return the file of the imported module `module_name`, without loading a lazy module."""
    with suppress(AttributeError):
        path = object.__getattribute__(sys.modules.get(module_name), "__dict__").get("__file__")
        return path if type(path) is str else ""
    return ""
