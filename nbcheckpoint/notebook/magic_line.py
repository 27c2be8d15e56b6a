"""Parses the line `%%checkpoint NAME --options`, and separates it from the cell's body."""

import re
import traceback
from collections.abc import Callable, Iterator
from typing import NamedTuple

import click
from IPython.core.inputtransformer2 import leading_indent
from IPython.core.interactiveshell import InteractiveShell

from nbcheckpoint.cache.context import CacheOptions
from nbcheckpoint.cache.validation import compile_requirement
from nbcheckpoint.errors import CheckpointError
from nbcheckpoint.formatting import parse_duration
from nbcheckpoint.management.parsing import convert_usage_errors
from nbcheckpoint.settings import get_boolean_setting
from nbcheckpoint.storage.catalog import normalize_name

MAGIC = "%%checkpoint"

_MAGIC_LINE_PATTERN = re.compile(rf"\s*{MAGIC}(?=\s|$)([^\n]*)\n?")
_OPTION_PATTERN = re.compile(r"--?[a-zA-Z]")
# Word processors replace two hyphens with a dash.
_TYPOGRAPHIC_DASH_PATTERN = re.compile(r"(?<!\S)[\u2013\u2014]-?(?=[a-z])")
# A quote opens only at the start of a word or after `=`, so an apostrophe is ordinary text.
_WORD_PATTERN = re.compile(r"""(?:(?<![^\s=])(?:"[^"]*"|'[^']*')|\{[^{}]*\}|\S)+""")
# The methods of IPython and ipykernel that transform a cell and then run it, and our simulation.
_CELL_RUNNER_NAMES = ("_run_cell", "do_execute", "transform_as_if_running")
_MIN_SNAPSHOT_INTERVAL_SECONDS = 1e-9  # An interval of 0 would mean that `--every` is not set.


class CheckpointedSource(NamedTuple):
    """The source of a checkpointed cell: the `arguments` of its magic, and its `body`."""

    arguments: str
    body: str


@click.command(MAGIC, context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("name", required=False)
@click.option("--force", is_flag=True, help="Run, and replace the checkpoint if the run succeeds.")
@click.option("--off", is_flag=True, help="Run as a plain cell, even if autocache is on.")
@click.option(
    "--ignore",
    multiple=True,
    metavar="NAME...",
    help="Leave these inputs (variables, files, packages, `random`) out of the key.",
)
@click.option(
    "--depends",
    multiple=True,
    metavar="PATH...",
    help="Add files, directories or globs that cannot be observed, such as a subprocess's.",
)
@click.option(
    "--skip", multiple=True, metavar="VAR...", help="Do not save these. A hit unbinds them."
)
@click.option("--expires", multiple=True, metavar="7d", help="An older checkpoint is a miss.")
@click.option(
    "--version",
    type=click.IntRange(min=1),
    default=1,
    metavar="N",
    help="Part of the key. A @migration converts the values of an older version.",
)
@click.option(
    "--require", multiple=True, metavar="EXPR", help="Save only while this is true; else stop."
)
@click.option(
    "--every",
    multiple=True,
    metavar="50|30s",
    help="Take snapshots by items of the innermost loop, or by time, instead of adaptively.",
)
@click.option(
    "--pause-after",
    type=click.IntRange(min=1),
    metavar="N",
    help="Pause after N more items of the outermost loop.",
)
def command() -> None:
    """Save what this cell does, and restore it whenever its code and inputs are the same.

    The inputs are all that the cell reads: variables, functions, local modules, files, environment
    variables, seeded random state and package versions. They are detected automatically.

    NAME may be any text, and may use {variable}. Without one, the cell is named after the first
    variable that it assigns. An unfinished loop resumes when the cell is run again.

    `%checkpoints` lists, restores and invalidates checkpoints.
    """


def format_help() -> str:
    """Return the help text of `%%checkpoint`."""
    return command.get_help(click.Context(command, info_name=MAGIC, **command.context_settings))


def split_cell(source: str) -> CheckpointedSource | None:
    """Split the cell `source` after its first line, or return None if it has no `%%checkpoint`."""
    match = _MAGIC_LINE_PATTERN.match(source)
    return CheckpointedSource(match[1].strip(), source[match.end() :]) if match else None


def remove_magic_line(lines: list[str]) -> list[str]:
    """Blank the magic in a cell's `lines`, so that IPython runs the body with its line numbers.

    This is an IPython input transformer.
    """
    if not lines or not _MAGIC_LINE_PATTERN.match(lines[0]) or not _is_transforming_to_run():
        return lines
    body_indexes = (index for index, line in enumerate(lines) if index and line.strip())
    body_start = next(body_indexes, len(lines))
    body: list[str] = leading_indent(lines[body_start:])
    if body and body[0].startswith("%%"):  # A stacked magic must be on the first line.
        return body
    return ["\n"] * body_start + body


def transform_as_if_running(shell: InteractiveShell, source: str) -> str:
    """Return the Python code that `shell` would parse in order to run the cell `source`."""
    return str(shell.transform_cell(source))


def get_literal_name(arguments: str) -> str:
    """Return the name in the `arguments` of `%%checkpoint` as written, even if they are invalid."""
    return re.sub(r"(^|\s)--.*", "", arguments).strip("\"' ")


def is_inside_cell() -> bool:
    """Return whether the code of a cell is on the call stack, as for the body of `%%capture`."""
    return any(frame.f_code.co_name == "run_code" for frame, _ in traceback.walk_stack(None))


def _is_transforming_to_run() -> bool:
    """Return whether the shell will run the cell that is being transformed.

    Other callers, such as `%%time` and a terminal's prompt, need the magic to stay.
    """
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name in _CELL_RUNNER_NAMES:
            return True
        if frame.f_code.co_name == "run_code":
            break
    return False


def parse_arguments(line: str, expand: Callable[[str], str]) -> tuple[str | None, CacheOptions]:
    """Return the name, or None, and the options in the arguments `line` of `%%checkpoint`.

    Args:
        expand: Substitutes `{expression}` in one word. The result remains one word.

    Raises:
        CheckpointError: `line` is invalid.
    """
    is_forced = get_boolean_setting("FORCE")
    if not line or line.isidentifier():  # The usual case. click takes a fifth of a small hit.
        return normalize_name(line) if line else None, CacheOptions(force=is_forced)
    words = _split_words(line)
    option_indexes = (index for index, word in enumerate(words) if _OPTION_PATTERN.match(word))
    name_length = next(option_indexes, len(words))
    name = _remove_quotes(words[0]) if name_length == 1 else " ".join(words[:name_length])
    with convert_usage_errors(MAGIC):
        click_arguments = list(_iter_click_arguments(words[name_length:], expand))
        values = command.make_context(MAGIC, click_arguments).params
    name = name or values["name"]

    requirement = " ".join(values["require"])
    if len(values["require"]) == 1:
        requirement = _remove_quotes(requirement)
    if requirement:
        compile_requirement(requirement)  # Report a syntax error before the cell runs.
    every_items, every_seconds = _parse_snapshot_interval(" ".join(values["every"]))
    options = CacheOptions(
        force=values["force"] or is_forced,
        ignore=tuple(part for value in values["ignore"] for part in value.split(",") if part),
        depends=values["depends"],
        skip=tuple(re.findall(r"[^\s,]+", " ".join(values["skip"]))),
        expires=parse_duration(" ".join(values["expires"])) if values["expires"] else None,
        version=values["version"],
        require=requirement,
        every_items=every_items,
        every_seconds=every_seconds,
        pause_after=values["pause_after"],
    )
    return normalize_name(expand(name)) if name else None, options


def is_exempt(line: str) -> bool:
    """Return whether the arguments `line` of `%%checkpoint` have the option `--off`."""
    return "off" in line and not {"--off", "-off"}.isdisjoint(_split_words(line))


def split_arguments(line: str) -> list[str]:
    """Return the words of the arguments `line` of `%checkpoints`, without their quotes."""
    return list(map(_remove_quotes, _split_words(line)))


def _parse_snapshot_interval(text: str) -> tuple[int, float]:
    """Return the value `text` of `--every` as items and seconds. Those that are not set are 0."""
    if not text:
        return 0, 0
    if not text.isdecimal():
        return 0, max(parse_duration(text), _MIN_SNAPSHOT_INTERVAL_SECONDS)
    if not int(text):
        raise CheckpointError(
            "--every 0 is invalid. Use a positive number of items, or a duration such as 30s."
        )
    return int(text), 0


def _split_words(line: str) -> list[str]:
    """Split `line` at the spaces outside quotes and braces, up to a comment."""
    words: list[str] = _WORD_PATTERN.findall(_TYPOGRAPHIC_DASH_PATTERN.sub("--", line))
    return words[: words.index("#")] if "#" in words else words


def _remove_quotes(word: str) -> str:
    is_quoted = len(word) > 1 and word[0] == word[-1] and word[0] in "'\""
    return word[1:-1] if is_quoted else word


def _iter_click_arguments(words: list[str], expand: Callable[[str], str]) -> Iterator[str]:
    """Yield `words` in the form that click accepts: `--ignore a b` as `--ignore a --ignore b`."""
    list_options = {name for param in command.params if param.multiple for name in param.opts}
    option = ""
    value_count = 0
    for word in words:
        value = word
        if _OPTION_PATTERN.match(word):
            if option in list_options and not value_count:
                raise CheckpointError(f"{option} needs a value. See {MAGIC}?")
            option, separator, value = word.partition("=")
            if len(option) > 2:  # Accept `-force` for `--force`.
                option = "--" + option.lstrip("-")
            value_count = 0
            yield option
            if not separator:
                continue
        elif value_count and option in list_options:
            yield option
        value_count += 1
        yield value if option == "--require" else expand(_remove_quotes(value))
