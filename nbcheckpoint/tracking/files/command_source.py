"""Creates file events from commands and from the arguments of libraries, on every system."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from nbcheckpoint.tracking.files.argument_source import PATH_ARGUMENT_EVENT, monitor_calls
from nbcheckpoint.tracking.files.digests import GlobPattern, GlobSyntax
from nbcheckpoint.tracking.files.events import FileEvent, FileOperation
from nbcheckpoint.tracking.files.tracker import FileTracker, iter_path_strings
from nbcheckpoint.tracking.hooks import (
    Arguments,
    AuditListener,
    CallOrigin,
    Hook,
    HookedCall,
    get_call_origin,
)

# The root directory has an empty name.
_SYSTEM_NAMES = frozenset({"", "home", "media", "mnt", "opt", "run", "tmp", "usr", "var", "Users"})
_SHELL_NAMES = frozenset({"sh", "bash", "dash", "zsh", "ksh"})
# The groups are an operator before the word, and the word in single, double or no quotes.
_WORD_PATTERN = r"""(>>|>|=)?[ \t]*(?:'([^']*)'|"([^"]*)"|((?:\\ |[^\s'"`;|&<>()=])+))"""
_REDIRECTIONS = {">": FileOperation.WRITE, ">>": FileOperation.APPEND}
# The name of a missing file is stored, so this must not match a token or a URL.
MISSING_FILE_PATTERN = r"\w[\w.-]{0,60}\.[A-Za-z]\w{0,7}"
# The first word of a command, or one after an operator.
_PROGRAM_PATTERN = r"(?m)(?:^|[;|&(`]|\s-c\s)\s*(?:[\w./-]*/)?([a-z]+)(?![\w./-])"
# The group has the operands of a recursive `rm`.
_REMOVAL_PATTERN = r"(?<![\w.-])rm(?: -f)? -f?[rR]f?((?: +[^\s;|&<>]+)+)"
_SHELL_VARIABLE_PATTERN = r"\$\{?([A-Za-z]\w*)"
# A read of an environment variable in Python, R, Julia, Ruby, Perl, awk or JavaScript.
_SCRIPT_VARIABLE_PATTERN = (
    r"""(?:(?:getenv|environ(?:\.get)?|ENV(?:IRON)?)\s*[\[({]\s*["']|process\.env\.)(\w+)"""
)
SCRIPT_SUFFIXES = (".py", ".sh", ".R", ".r", ".jl", ".rb", ".pl", ".awk", ".js")
MAX_SCRIPT_CHARACTERS = 1 << 20


class Word(NamedTuple):
    """A part of a command that may be a path.

    Attributes:
        operator: The redirection or `=` that precedes it, if any.
        is_nested: It is part of a quoted string, or of an argument that no shell interprets.
    """

    text: str
    operator: str = ""
    is_nested: bool = False


class Command(NamedTuple):
    """The `text` of a command that is about to run in the normalized `directory`.

    Attributes:
        is_from_user: The user wrote it. A library passes its programs the paths that they use.
    """

    text: str
    directory: str
    is_from_user: bool


def split_command(text: str, *, is_nested: bool = False) -> Iterator[Word]:
    """Yield the words of the shell command `text`, and those inside its quoted strings."""
    for operator, single_quoted, double_quoted, bare in re.findall(_WORD_PATTERN, text):
        quoted = single_quoted or double_quoted
        yield Word(quoted or bare.replace("\\ ", " "), operator, is_nested)
        yield from split_command(quoted, is_nested=True)


def list_program_names(commands: Iterable[str]) -> set[str]:
    """Return the names of the programs that `commands` start, such as `git`."""
    return {name for command in commands for name in re.findall(_PROGRAM_PATTERN, command)}


def find_environment_names(commands: Iterable[str], read_paths: Iterable[str]) -> set[str]:
    """Return the environment variables that `commands`, or scripts among `read_paths`, name."""
    shell_texts = list(commands)
    other_texts: list[str] = []
    for path in read_paths:
        if path.endswith(SCRIPT_SUFFIXES):
            with suppress(OSError), open(path, errors="replace") as file:
                texts = shell_texts if path.endswith(".sh") else other_texts
                texts.append(file.read(MAX_SCRIPT_CHARACTERS))
    return {
        *re.findall(_SHELL_VARIABLE_PATTERN, "\n".join(shell_texts)),
        *re.findall(_SCRIPT_VARIABLE_PATTERN, "\n".join(shell_texts + other_texts)),
    }


class CommandFileSource:
    """The source of events for the paths and patterns that a command or a library is given.

    Attributes:
        commands: The text of each command so far.
    """

    def __init__(
        self,
        tracker: FileTracker,
        watch_directory: Callable[[str], bool] = lambda _: False,
        on_native_call: Callable[[], None] = lambda: None,
        on_command: Callable[[Command], None] = lambda _: None,
    ) -> None:
        """Report to `tracker`.

        Args:
            watch_directory: Returns whether another source will report accesses in a directory.
            on_native_call: Called before a command runs, and before a library gets a path.
            on_command: Called for each command, once the directories that it names are watched.
        """
        self.commands: set[str] = set()
        self._tracker = tracker
        self._watch_directory = watch_directory
        self._on_native_call = on_native_call
        self._on_command = on_command
        self._argument_directories: dict[str, bool] = {}  # whether each has a watch

    def create_audit_listeners(self) -> dict[str, AuditListener]:
        """Return a listener for each audit event that contains a command or a path."""
        return {
            "subprocess.Popen": self._handle_popen,
            "os.system": self._handle_system,
            "os.posix_spawn": self._handle_posix_spawn,
            "exec": lambda arguments, _: monitor_calls(arguments),
            PATH_ARGUMENT_EVENT: self._handle_path_argument,
        }

    def create_hooks(self) -> list[Hook]:
        """Return hooks for `!command` and `%%bash`, whose text is in no audit event."""
        return [
            Hook("pexpect.pty_spawn", "spawn._spawn", self._handle_pexpect),
            Hook("IPython.core.magics.script", "ScriptMagics.shebang", self._handle_script_magic),
        ]

    def _handle_popen(self, arguments: Arguments, frame: FrameType) -> None:
        _, command, directory, _ = arguments
        if type(command) is str:  # Windows has a command line in place of arguments.
            command = ["sh", "-c", command]
        self._record_command(command, frame, os.fsdecode(directory or ""))

    def _handle_system(self, arguments: Arguments, frame: FrameType) -> None:
        self._record_command(["sh", "-c", os.fsdecode(arguments[0])], frame)

    def _handle_posix_spawn(self, arguments: Arguments, frame: FrameType) -> None:
        if frame.f_globals.get("__name__") != "subprocess":
            self._record_command(arguments[1], frame)

    def _handle_path_argument(self, arguments: Arguments, _: FrameType) -> None:
        """Record a path that a library gets, unless the watch of its directory reports its use."""
        self._on_native_call()
        path = os.path.expanduser(arguments[0])
        parent = os.path.dirname(path) or "."
        key = self._tracker.paths.normalize_path(parent)
        if key not in self._argument_directories and os.path.isdir(parent):
            self._argument_directories[key] = self._watch_directory(parent)
        if self._argument_directories.get(key, True):
            return
        if os.path.isdir(path):
            if not is_shared_directory(path) and path not in (".", "./"):
                self._record_word(Word(path), "")
        elif "*" in path:
            self._record_word(Word(path), "")
        elif os.path.exists(path):
            self._record(path, FileOperation.STAT)
        else:
            self._record(path, FileOperation.MAY_CREATE)

    def _handle_pexpect(self, call: HookedCall) -> None:
        self._record_command(call.arguments[1:3], call.caller)

    def _handle_script_magic(self, call: HookedCall) -> None:
        line, cell = call.arguments[1:3]
        self._record_command([*line.split(), "-c", cell], call.caller)

    def _record_command(self, command: object, caller: FrameType, directory: str = "") -> None:
        """Record the paths in the arguments of `command`, which runs in `directory`."""
        arguments = list(iter_path_strings(command))
        origin = get_call_origin(caller)
        if not arguments or origin is CallOrigin.INFRASTRUCTURE:
            return
        self.commands.add(text := " ".join(arguments))
        self._on_native_call()
        self._watch_program_directories(text, directory)
        if directory:
            self._watch_directory(directory)
        is_shell = os.path.basename(arguments[0]) in _SHELL_NAMES
        words: list[Word] = []
        for previous, argument in zip(["", *arguments], arguments, strict=False):
            if is_shell and previous == "-c":
                words += split_command(argument)
            else:
                words += [Word(argument), *split_command(argument, is_nested=True)]
        for word in dict.fromkeys(words):
            if word.text and "\0" not in word.text:
                self._record_word(word, directory)
                if os.path.isdir(path := _expand_word(word, directory)):  # as in `git -C path`
                    self._watch_program_directories(text, path)
        self._record_removals(text, directory)
        directory = self._tracker.paths.normalize_path(directory or ".")
        self._on_command(Command(text, directory, is_shell or origin is CallOrigin.USER))

    def _record_removals(self, command: str, directory: str) -> None:
        """Record the trees that `command`, which runs in `directory`, deletes with `rm -r`."""
        for operands in re.findall(_REMOVAL_PATTERN, command):
            for word in split_command(operands):
                if not (word.is_nested or word.text.startswith("-")):
                    path = _expand_word(word, directory).removesuffix("/*")
                    self._record(path, FileOperation.CLEAR_TREE)

    def _watch_program_directories(self, command: str, directory: str) -> None:
        """Watch the nearest hidden directory, such as `.git`, that is named after each program."""
        start = Path(directory).absolute()
        for name in list_program_names([command]):
            for parent in (start, *start.parents):
                if is_shared_directory(str(parent)):
                    break
                if (parent / f".{name}").is_dir():
                    self._watch_directory(os.path.relpath(parent / f".{name}"))
                    break

    def _record_word(self, word: Word, directory: str) -> None:
        path = _expand_word(word, directory)
        parent, name = os.path.split(path)
        parent = parent or "."
        if word.operator in _REDIRECTIONS and not word.is_nested:
            if os.path.isdir(parent):
                self._record(path, _REDIRECTIONS[word.operator])
        elif os.path.isfile(path):
            # The tracker takes this for an input, or for an output if it changes.
            self._record(path, FileOperation.STAT)
            self._record(path, FileOperation.MAY_CHANGE_MODE)
            self._watch_directory(parent)
        elif os.path.isdir(path):
            if not (self._watch_directory(path) or word.is_nested or is_shared_directory(path)):
                self._record(path, FileOperation.NAME_DIRECTORY)
        elif word.is_nested or not os.path.isdir(parent):
            return
        elif "*" in name and " " not in name:
            if not self._watch_directory(parent):
                self._record_pattern(path)
        elif not word.operator and re.fullmatch(MISSING_FILE_PATTERN, name):
            self._record(path, FileOperation.STAT)
            self._watch_directory(parent)

    def _record_pattern(self, path: str) -> None:
        pattern = GlobPattern(GlobSyntax.PLAIN, path)
        event = FileEvent(path, FileOperation.GLOB, CallOrigin.LIBRARY, pattern=pattern)
        self._tracker.record(event)
        for match in glob.glob(path):
            self._record(match, FileOperation.STAT)

    def _record(self, path: str, operation: FileOperation) -> None:
        self._tracker.record(FileEvent(path, operation, CallOrigin.LIBRARY))


def _expand_word(word: Word, directory: str) -> str:
    """Return the path that `word` denotes in a command that runs in `directory`."""
    return os.path.join(directory, os.path.expanduser(os.path.expandvars(word.text)))


def is_shared_directory(directory: str) -> bool:
    """Return whether unrelated programs use `directory`: `/`, `/tmp`, a home and the like."""
    path = os.path.abspath(directory)
    parent = os.path.dirname(path)
    temporary_directory = os.environ.get("TMPDIR", "").rstrip("/")
    is_top_level = parent == os.path.dirname(parent) and os.path.basename(path) in _SYSTEM_NAMES
    return is_top_level or path in (os.path.expanduser("~"), temporary_directory)
