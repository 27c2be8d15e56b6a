"""Finds the paths that commands, scripts and configuration files mention.

No system reports the `stat` calls of another process, nor any access outside the watched trees.
The text that a program runs or reads is the only evidence of those. A path is mentioned if that
text has it in full, or has each of its components, as in `os.path.join("data", "a.csv")`.
"""

import os
import re
import stat
from collections import deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from os import access as unhooked_access
from os import stat as unhooked_stat

from nbcheckpoint.tracking.files.command_source import (
    MAX_SCRIPT_CHARACTERS,
    MISSING_FILE_PATTERN,
    SCRIPT_SUFFIXES,
    find_environment_names,
)
from nbcheckpoint.tracking.files.digests import format_stat_signature

_MAX_DATA_FILE_BYTES = 256 << 10
_MAX_SEARCHED_DIRECTORIES = 64
_MAX_PLACEHOLDER_VALUES = 32

_SHELL_FILE_PATTERN = r"(?i)\.(?:sh|bash|zsh|mk)$|(?:^|/)\w*makefile$"
_TOKEN_PATTERN = r"[\w.@+~/-]+"
_STRING_PATTERN = r"""'([^'\n]{1,300})'|"([^"\n]{1,300})\""""
_DISTANT_PATH_PATTERN = r"(?<![\w.:/<*})-])(?:(?:~|\.\.|/[\w.-]+)/[\w.@+/-]+)"
# The group only looks absolute, as in `root + "/data"` or `${root}/data`.
_APPENDED_PATH_PATTERN = r"""(?:[})]["']?|\+\s*["']|\$\w+["'])(/[\w./-]+)"""
_IMPORT_PATTERN = r"(?m)(?:^\s*(?:lazy +)?(?:from|import)|\s-m) +([\w.]+)"
_PARENT_PATTERN = r"\bparents?\b|dirname|pardir|\.\.[/'\" ;]"
_PLACEHOLDER_PATTERN = r"\$\w+|\$?\{\w*\}|%s"
_TEMPLATE_PATTERN = rf"([\w.-]*)(?:{_PLACEHOLDER_PATTERN})(?!\w*\{{)([\w.-]*)"
_VALUE_PATTERN = r"(?<![^\s='\"])\w[\w-]{0,31}(?![^\s;'\"])"
_SHELL_TEST_PATTERN = r"(?:\btest|\[)\s+(?:!\s+)?-[defrsxL]\s+([^\s;&|\]]+)"
_PROGRAM_TEST_PATTERN = r"(?m)^.*(?:\b(?:exists|is_?file|is_?dir)(?:Sync)?\().*$"
_TIMES_PATTERN = r"mtime|getctime"
_SHELL_TIMES_PATTERN = (
    r"(?m)(?:^|[;|&(`]|-c\s)\s*(?:make|stat|rsync|ls\s+-\w*[lt]\w*|cp\s+-\w*u\w*|date\s+-r)(?!\S)"
    r"|\s-(?:newer\w*|[acm]min|[ac]time|[no]t|printf)\s"
)
_SIZES_PATTERN = r"getsize|st_size|st_mode|file\.size|\bdu\s|\s-(?:size|empty|perm)\b|\bchmod\b"


@dataclass
class Vocabulary:
    """What the text of some commands and files says about paths.

    Attributes:
        paths: The words that may be whole paths.
        names: The words that may be components of a path.
        tested_names: The names whose absence may matter, since the text has an existence test.
        templates: The text before and after each placeholder in a name, as in `$1.txt`.
        tested_templates: Those of them that are the operand of an existence test.
        values: The words that a placeholder may stand for.
        uses_parent: The code may compute the parent of a directory.
        uses_sizes, uses_times: It asks for the sizes or modes of files, or for their times.
    """

    paths: set[str] = field(default_factory=set)
    names: set[str] = field(default_factory=set)
    tested_names: set[str] = field(default_factory=set)
    templates: set[tuple[str, str]] = field(default_factory=set)
    tested_templates: set[tuple[str, str]] = field(default_factory=set)
    values: set[str] = field(default_factory=set)
    uses_parent: bool = False
    uses_sizes: bool = False
    uses_times: bool = False

    def merge(self, other: Vocabulary) -> None:
        """Add the words and properties of `other` to this vocabulary."""
        for name, value in vars(other).items():
            vars(self)[name] |= value

    def expand_templates(self, templates: Iterable[tuple[str, str]]) -> set[str]:
        """Return the names that `templates` give with each of `values`."""
        values = sorted(self.values)[:_MAX_PLACEHOLDER_VALUES]
        return {prefix + value + suffix for prefix, suffix in templates for value in values}


@dataclass
class Mentions:
    """The mentioned paths that are `files`, that are `directories`, and that are `missing`."""

    files: set[str] = field(default_factory=set)
    directories: set[str] = field(default_factory=set)
    missing: set[str] = field(default_factory=set)


def is_script(path: str) -> bool:
    """Return whether the name of `path` is that of a program's source or of a makefile."""
    return path.endswith(SCRIPT_SUFFIXES) or bool(re.search(_SHELL_FILE_PATTERN, path))


def parse_command(command: str) -> Vocabulary:
    """Return the vocabulary of the shell `command`."""
    vocabulary = _parse_code(command, is_shell=True)
    vocabulary.values.update(re.findall(_VALUE_PATTERN, command))
    vocabulary.paths |= _read_variables(find_environment_names([command], ()))
    return vocabulary


def parse_file(absolute_path: str) -> Vocabulary:
    """Return the vocabulary of a script, or the distant paths in another small text file."""
    vocabulary = Vocabulary()
    try:
        stat_result = unhooked_stat(absolute_path)
        is_small = stat_result.st_size <= _MAX_DATA_FILE_BYTES
        if stat.S_ISREG(stat_result.st_mode) and (is_small or is_script(absolute_path)):
            parsed, names = _parse_file(absolute_path, format_stat_signature(stat_result))
            vocabulary.merge(parsed)
            vocabulary.paths |= _read_variables(names)
    except OSError:
        pass  # The run could not have read it either, or has deleted it.
    return vocabulary


def find_mentions(
    vocabulary: Vocabulary,
    directories: Collection[str],
    base_directory: str,
    is_excluded: Callable[[str], bool],
) -> Mentions:
    """Return the paths that `vocabulary` mentions. No directory is listed or opened for this.

    Args:
        directories: Where a relative path may start.
        base_directory: What `directories` and the results are relative to.
        is_excluded: Returns whether an absolute path is to be left out, with all below it.
    """
    mentions = Mentions()
    names = vocabulary.names | vocabulary.expand_templates(vocabulary.templates)
    tested_names = vocabulary.expand_templates(vocabulary.tested_templates)
    tested_names |= vocabulary.tested_names
    worklist = deque(sorted(directories))
    if vocabulary.uses_parent:
        worklist += (os.path.normpath(os.path.join(path, "..")) for path in sorted(directories))
    visited_paths = set(worklist)

    def visit_path(path: str) -> None:
        path = os.path.normpath(path)
        absolute_path = os.path.normpath(os.path.join(base_directory, path))
        if path in visited_paths or is_excluded(absolute_path):
            return
        visited_paths.add(path)
        if os.path.isdir(absolute_path):
            mentions.directories.add(path)
            worklist.append(path)
        elif os.path.isfile(absolute_path):
            mentions.files.add(path)

    for word in sorted(vocabulary.paths):
        for path in {os.path.join(start, os.path.expanduser(word)) for start in directories}:
            # The rest may be a name that the program computes or creates.
            for candidate in (path, os.path.dirname(path)):
                if candidate and _exists(os.path.join(base_directory, candidate)):
                    visit_path(candidate)
                    break
    for _ in range(_MAX_SEARCHED_DIRECTORIES):
        if not worklist:
            break
        directory = worklist.popleft()
        prefix = os.path.join(base_directory, directory, "")
        for name in sorted(name for name in names | tested_names if _exists(prefix + name)):
            visit_path(os.path.join(directory, name))
        missing_paths = (os.path.normpath(os.path.join(directory, name)) for name in tested_names)
        mentions.missing.update(
            path for path in missing_paths if not _exists(os.path.join(base_directory, path))
        )
    return mentions


@lru_cache(maxsize=256)
def _parse_file(absolute_path: str, signature: str) -> tuple[Vocabulary, set[str]]:
    """Return the vocabulary of a file with the stat `signature`, and its environment variables."""
    with open(absolute_path, errors="replace") as file:
        text = file.read(MAX_SCRIPT_CHARACTERS)
    if "\0" in text:
        return Vocabulary(), set()
    if not (is_script(absolute_path) or text.startswith("#!")):
        return Vocabulary(paths=set(re.findall(_DISTANT_PATH_PATTERN, text))), set()
    is_shell = bool(re.search(_SHELL_FILE_PATTERN, absolute_path) or re.match(r"#!.*sh\b", text))
    vocabulary = _parse_code(text, is_shell=is_shell)
    if vocabulary.tested_names or re.search(_PROGRAM_TEST_PATTERN, text):
        is_filename = re.compile(MISSING_FILE_PATTERN).fullmatch
        filenames = filter(is_filename, sorted(vocabulary.names))
        vocabulary.tested_names.update(name for name in filenames if not is_script(name))
    return vocabulary, find_environment_names([text], ())


def _parse_code(text: str, *, is_shell: bool) -> Vocabulary:
    """Return the vocabulary of the code `text`. Unless it `is_shell`, only its strings count."""
    strings = _list_strings(text)
    path_text = text if is_shell else "\n".join(strings)
    words = {*re.findall(_TOKEN_PATTERN, path_text), *strings}
    names = {name for word in words for name in word.split("/")}
    for module in re.findall(_IMPORT_PATTERN, text):
        names.update(name + suffix for name in module.split(".") for suffix in ("", ".py"))
    operands = re.findall(_SHELL_TEST_PATTERN, path_text)
    if not is_shell:
        operands += _list_strings("\n".join(re.findall(_PROGRAM_TEST_PATTERN, text)))
    operands = [os.path.basename(operand.strip("'\"").rstrip("/")) for operand in operands]
    assignments = re.findall(r"\w=['\"]?([\w-]{1,32})(?![^\s;'\"])", text) if is_shell else ()
    paths = {word for word in words if re.fullmatch(r"[~.]*/[^/].*", word)}
    return Vocabulary(
        paths=paths.difference(re.findall(_APPENDED_PATH_PATTERN, text)),
        names=names - {"", ".", ".."},
        tested_names=set(filter(re.compile(r"\.?\w[\w.-]{0,60}").fullmatch, operands)),
        templates=_find_templates(path_text),
        tested_templates=_find_templates("\n".join(operands)),
        values=set(islice(assignments, _MAX_PLACEHOLDER_VALUES)),
        uses_parent=bool(re.search(_PARENT_PATTERN, text)),
        uses_sizes=bool(re.search(_SIZES_PATTERN, text)),
        uses_times=bool(
            re.search(_TIMES_PATTERN, text) or (is_shell and re.search(_SHELL_TIMES_PATTERN, text))
        ),
    )


def _list_strings(text: str) -> list[str]:
    return [single or double for single, double in re.findall(_STRING_PATTERN, text)]


def _find_templates(text: str) -> set[tuple[str, str]]:
    """Return the text around each placeholder in `text` that is only a part of a name."""
    words = (word for word in text.split() if re.search(_PLACEHOLDER_PATTERN, word))
    return {parts for word in words for parts in re.findall(_TEMPLATE_PATTERN, word[:300])} - {
        ("", "")
    }


def _read_variables(names: Iterable[str]) -> set[str]:
    """Return the values of the environment variables `names` that may be paths."""
    return {value for name in names if os.sep in (value := os.environ.get(name, ""))}


def _exists(absolute_path: str) -> bool:
    try:
        return unhooked_access(absolute_path, os.F_OK)
    except ValueError:  # It cannot be encoded as a path.
        return False
