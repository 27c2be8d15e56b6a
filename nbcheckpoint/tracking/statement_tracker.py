"""Tracks the statements that change libraries: earlier ones are inputs, a cell's own are effects.

The earlier statements come from the shell's input history, so a plain cell pays nothing for them,
and those from before `%load_ext` count too.
"""

import ast
import linecache
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from itertools import filterfalse
from typing import Any, NamedTuple, Self, cast

from nbcheckpoint.errors import USER_CODE_ERRORS, Reason, ReasonCode, summarize_error
from nbcheckpoint.serialization import lazy_imports
from nbcheckpoint.serialization.bytecode import SUBCLASSES_MARKER, AttributePath
from nbcheckpoint.serialization.scopes import UNBOUND, Namespace, is_library_module
from nbcheckpoint.serialization.secrets import SecretRegistry, is_credential_name
from nbcheckpoint.tracking.call_arguments import ArgumentRecorder
from nbcheckpoint.tracking.files.digests import compute_names_digest
from nbcheckpoint.tracking.hooks import unwrap_hooked
from nbcheckpoint.tracking.indirect_statements import list_indirect_statements
from nbcheckpoint.tracking.inputs import InputKey, InputKind, Inputs
from nbcheckpoint.tracking.library_baselines import is_watched_package, is_watching_imports
from nbcheckpoint.tracking.library_statements import (
    UNTRACKED_PACKAGES,
    LibraryStatement,
    classify_native_call,
    classify_statement,
    describe_statement,
    is_plain_data,
    is_scalar,
    is_user_definition,
    iter_candidates,
    parse_cell,
)
from nbcheckpoint.tracking.outputs import discard_output
from nbcheckpoint.tracking.setting_tracker import CodeReach, can_read_settings
from nbcheckpoint.tracking.value_encoding import UnsavableValueError, decode_value, encode_value

# The JSON form of a statement to repeat: its `package` and `subject`, and either its `source`, or a
# `target` and its `value` or `encoded_value`. With a `source`, it may have the `function` that this
# calls and the encoded arguments of its `calls`.
type StoredStatement = dict[str, Any]

_HISTORY_NAME = "_ih"
_OUTPUTS_NAME = "_oh"
_NO_STATEMENTS_DIGEST = "none"
# Stands for the notebook's subclasses in place of a package.
SUBCLASSES_NAME = "__subclasses__"
_VALUE_NAME = "__nbcheckpoint_value__"
_PROCESS_CALL_PATTERN = re.compile(r"\.(pandas|register_\w+_accessor|create_\w+)$|^cv2\.")


class StatementsInput(NamedTuple):
    """The statements that have changed `package`. For a call, those of the running cell count.

    `overwritten` has a digest of each subject that the run set before it could read the package.
    """

    package: str
    is_call: bool
    overwritten: tuple[str, ...] = ()

    @classmethod
    def from_key(cls, key: InputKey) -> Self:
        """Return the fields of a key of kind `LIBRARY_STATEMENTS`."""
        name, *overwritten = key.name.split(",")
        package, *flags = name.split(" ")
        return cls(package, bool(flags), tuple(overwritten))

    def to_key(self) -> InputKey:
        """Return the key of this input."""
        name = f"{self.package} call" if self.is_call else self.package
        return InputKey(InputKind.LIBRARY_STATEMENTS, ",".join([name, *self.overwritten]))


class _ParsedHistory(NamedTuple):
    """The `sources` of the finished cells, and their `statements`."""

    sources: list[str]
    statements: list[LibraryStatement]


_parsed_history = _ParsedHistory([], [])
# The path of the script and the number of its variables, and the statements that they gave.
_parsed_script: tuple[tuple[str, int], list[LibraryStatement]] = ("", 0), []


def get_history_length(namespace: Namespace) -> int:
    """Return the number of cells that have started in `namespace`; 0 outside a shell."""
    return len(list_cell_sources(namespace))


def list_cell_sources(namespace: Namespace) -> Sequence[str]:
    """Return the source of each cell that has started in `namespace`."""
    sources: Sequence[str] = namespace.get(_HISTORY_NAME, ())
    return sources


def _list_earlier_statements(namespace: Namespace, *, is_call: bool) -> list[LibraryStatement]:
    """Return the last statement for each subject, except those that the running cell replaces."""
    global _parsed_history
    if not get_history_length(namespace):
        return _list_script_statements(namespace)
    *finished_sources, running_source = namespace[_HISTORY_NAME]
    known_sources, entries = _parsed_history
    if known_sources != finished_sources:
        if known_sources != finished_sources[: len(known_sources)]:  # The history was reset.
            known_sources, entries = [], []
        displayed_results = namespace.get(_OUTPUTS_NAME, ())
        entries = entries + [
            statement
            for index, source in enumerate(finished_sources)
            if index >= len(known_sources)
            for statement in _classify_cell(source, namespace, index in displayed_results)
        ]
        _parsed_history = _ParsedHistory(finished_sources, entries)
    statements = list(entries)
    if is_call:
        statements += _classify_cell(running_source, namespace)
    latest = {statement.subject: statement for statement in statements}
    if latest and not is_call:
        for subject in _iter_leading_subjects(running_source, namespace):
            latest.pop(subject, None)
        if any(statement.is_opaque for statement in latest.values()):  # A hit never repeats one.
            for node in iter_candidates(parse_cell(running_source)):
                latest.pop(ast.unparse(node), None)
    return list(latest.values())


def _list_script_statements(namespace: Namespace) -> list[LibraryStatement]:
    """Return the statements of the script whose variables are `namespace`, even future ones."""
    global _parsed_script
    version = _get_script_path(namespace), len(namespace)  # New names may be libraries.
    if _parsed_script[0] != version:
        statements = []
        counts = Counter[str]()
        for statement in _classify_cell("".join(linecache.getlines(version[0])), namespace):
            # Any of them may be the last that has run, so none replaces another.
            subject = " " * counts[statement.subject] + statement.subject
            counts[statement.subject] += 1
            statements.append(statement._replace(subject=subject))
        _parsed_script = version, statements
    return _parsed_script[1]


def _get_script_path(namespace: Namespace) -> str:
    """Return the file of the script whose variables are `namespace`, if libraries are watched."""
    return str(namespace.get("__file__") or "") if is_watching_imports() else ""


def list_statement_packages(namespace: Namespace, *, is_call: bool) -> set[str]:
    """Return the packages that earlier statements have changed. See `StatementsInput`."""
    statements = _list_earlier_statements(namespace, is_call=is_call)
    return {statement.package for statement in filterfalse(_is_credential, statements)}


def _classify_cell(
    source: str, namespace: Namespace, has_result: bool = False
) -> list[LibraryStatement]:
    """Return the statements in `source`. If it `has_result`, its last one ran to display that."""
    statements = []
    body = parse_cell(source).body
    for node in body:
        statements += list_indirect_statements(node, namespace)
        for candidate in iter_candidates(ast.Module([node], [])):
            statement = classify_statement(candidate, namespace)
            if not (statement or (has_result and candidate is body[-1])):
                statement = classify_native_call(candidate, namespace)
            if statement:
                statements.append(statement._replace(is_conditional=candidate is not node))
    return statements


def _iter_leading_subjects(source: str, namespace: Namespace) -> Iterator[str]:
    """Yield what the cell `source` sets before any of its code can have read it."""
    for node in parse_cell(source).body:
        statement = classify_statement(node, namespace)
        if statement and statement.is_pure:
            yield statement.subject
        elif can_read_settings(node, namespace):
            return


def _read_target(statement: LibraryStatement, namespace: Namespace) -> Any:
    """Return the current value of what `statement` assigns, or `UNBOUND` if it has none."""
    if statement.target:
        with suppress(*USER_CODE_ERRORS):
            return eval(statement.target, namespace)
    return UNBOUND


def _make_label(statement: LibraryStatement) -> str:
    return compute_names_digest([statement.subject])[:8]


def _is_credential(statement: LibraryStatement) -> bool:
    return bool(statement.target) and is_credential_name(statement.subject.rpartition(".")[2])


class EarlierStatements:
    """The current effect on each package of the statements that have run in `namespace`."""

    def __init__(self, namespace: Namespace, *, is_call: bool) -> None:
        self._namespace = namespace
        self._lines: dict[str, dict[str, str]] = {}  # by package and digest of the subject
        self._paths: dict[str, set[AttributePath]] = {}
        # Replacing an expired API key must not repeat paid work.
        statements = _list_earlier_statements(namespace, is_call=is_call)
        for statement in filterfalse(_is_credential, statements):
            lines = self._lines.setdefault(statement.package, {})
            label = _make_label(statement)
            if is_scalar(value := _read_target(statement, namespace)):
                lines[label] = f"{statement.subject}={value!r}"
            else:
                lines[label] = statement.source + statement.definition
                self._paths.setdefault(statement.package, set()).update(statement.paths)

    def record_subclasses(self) -> None:
        """Count the subclasses among the notebook's variables as the state of `SUBCLASSES_NAME`."""
        names = [
            name
            for name, value in self._namespace.copy().items()
            if issubclass(type(value), type) and value.__bases__ != (object,)
            if name == value.__name__ and is_user_definition(value)
        ]
        self._lines[SUBCLASSES_NAME] = {"": " ".join(names)}
        self._paths[SUBCLASSES_NAME] = {(name,) for name in names}

    def take_paths(self, packages: Iterable[str]) -> list[AttributePath]:
        """Return, only once, the user's data and code that were given to `packages`."""
        paths = sorted(path for package in packages for path in self._paths.pop(package, ()))
        values = (self._namespace.get(path[0], UNBOUND) for path in paths)
        return [
            path
            for path, value in zip(paths, values, strict=True)
            if is_user_definition(value) or is_plain_data(value)
        ]

    def compute_digest(self, package: str, overwritten: Collection[str]) -> str:
        """Return the digest of the effects on `package`, except the `overwritten` subjects."""
        items = self._lines.get(package, {}).items()
        lines = [line for label, line in items if label not in overwritten]
        return compute_names_digest(sorted(lines)) if lines else _NO_STATEMENTS_DIGEST


def compute_statements_digest(key: InputKey, namespace: Namespace) -> str:
    """Return the digest that the input `key` of kind `LIBRARY_STATEMENTS` has in `namespace`."""
    package, is_call, overwritten = StatementsInput.from_key(key)
    statements = EarlierStatements(namespace, is_call=is_call)
    if package == SUBCLASSES_NAME:
        statements.record_subclasses()
    return statements.compute_digest(package, overwritten)


def list_history_statements(namespace: Namespace) -> list[StoredStatement]:
    """Return the statements that repeat what all cells have done to libraries, where possible."""
    stored: list[StoredStatement] = []
    for statement in _list_earlier_statements(namespace, is_call=True):
        if _is_credential(statement):
            continue
        if is_scalar(value := _read_target(statement, namespace)):
            stored.append(_store_statement(statement, target=statement.target, value=value))
        elif _is_safe_to_repeat(statement):
            stored.append(_store_statement(statement, source=statement.source, guarded=False))
    return stored


def _is_safe_to_repeat(statement: LibraryStatement) -> bool:
    """Return whether the unobserved `statement` is known to have acted only inside the process."""
    if statement.is_conditional or not statement.is_pure:
        return False
    path = statement.subject.partition(" ")[0]
    return not is_watched_package(statement.package) or bool(_PROCESS_CALL_PATTERN.search(path))


def _store_statement(statement: LibraryStatement, **fields: Any) -> StoredStatement:
    return {"package": statement.package, "subject": statement.subject, **fields}


def record_restored_statements(statements: list[StoredStatement], namespace: Namespace) -> None:
    """Count the `statements` that a restore has repeated as part of the history of `namespace`."""
    _list_earlier_statements(namespace, is_call=True)
    for stored in statements:
        target = stored.get("target", "")
        for node in parse_cell(stored.get("source") or f"{target} = None").body:
            statement = describe_statement(stored["package"], stored["subject"], node)
            _parsed_history.statements.append(statement._replace(target=target))


def repeat_statements(
    statements: list[StoredStatement], namespace: Namespace, report_failure: Callable[[str], None]
) -> None:
    """Run the stored `statements` in `namespace`. Their run's outputs are replayed separately."""
    for statement in statements:
        source = statement.get("source") or f"{statement['target']} = {_VALUE_NAME}"
        try:
            value = decode_value(statement.get("encoded_value", statement.get("value")), namespace)
            with discard_output():
                if "calls" in statement:
                    _repeat_calls(statement, namespace)
                else:
                    exec(source, namespace, {_VALUE_NAME: value})
        except USER_CODE_ERRORS as error:
            if not statement.get("guarded"):
                report_failure(f"`{source}` failed when it was repeated ({summarize_error(error)})")


def _repeat_calls(statement: StoredStatement, namespace: Namespace) -> None:
    """Make the `calls` of `statement` from a frame of `namespace`, as the user's code did."""
    source = f"{statement['function']}(*{_VALUE_NAME}[0], **{_VALUE_NAME}[1])"
    for arguments in statement["calls"]:
        exec(source, namespace, {_VALUE_NAME: decode_value(arguments, namespace)})


class _OwnStatement(NamedTuple):
    statement: LibraryStatement
    node: ast.stmt
    bindings: dict[str, Any]  # the values that it evaluated
    recorder: ArgumentRecorder | None


class StatementTracker:
    """Tracks the statements that one run depends on, and those that it runs itself.

    Args:
        namespace: The notebook's variables.
        secrets: The secrets that the store replaces with placeholders.
        record_paths: Makes the variables at some paths inputs of the run.
        count_external_events: Returns a number that grows when a line first writes a file, and
            whenever the run uses the network or a subprocess.
        ignore: The packages whose statements need not be repeatable.

    Attributes:
        is_at_setter: The statement that was recorded last only sets the state of a library.
        current_packages: The packages that it changes in a way that a hit repeats.
    """

    def __init__(
        self,
        namespace: Namespace,
        secrets: SecretRegistry,
        record_paths: Callable[[list[AttributePath]], None],
        count_external_events: Callable[[], int],
        ignore: Collection[str],
    ) -> None:
        self._namespace = namespace
        self._secrets = secrets
        self._record_paths = record_paths
        self._count_external_events = count_external_events
        self._ignore = ignore
        self._is_call = False
        self._own: dict[str, _OwnStatement] = {}  # by subject, in the order of their last run
        self._last_calls: dict[str, int] = {}  # by subject, the number of events before it
        self._blocks: list[ast.stmt] = []  # the loops and `try` statements that have started
        self._read_packages: set[str] = set()
        self._overwritten: dict[str, set[str]] = {}  # by package; see `StatementsInput`
        self._resumed_calls: dict[str, list[Any]] = {}  # by the source of their statement
        self._exit_stack = ExitStack()
        self._problem: str | None = None
        self.is_at_setter = False
        self.current_packages: list[str] = []

    @cached_property
    def _earlier(self) -> EarlierStatements:
        """The earlier statements. This is first read before the run can change their effects."""
        statements = EarlierStatements(self._namespace, is_call=self._is_call)
        statements.record_subclasses()
        return statements

    def record_call(self, reach: CodeReach) -> None:
        """Record that the run is a call of a step, whose code has this `reach`."""
        self._is_call = True
        if _list_packages(reach):
            self.record_reach(reach)

    def record_reach(self, reach: CodeReach) -> None:
        """Record that code with this `reach` is about to run."""
        if not self.is_at_setter:
            self._read_packages.update(_list_packages(reach))
        if paths := self._earlier.take_paths(_list_packages(reach)):
            self._record_paths(paths)

    def record_statement(self, node: ast.stmt) -> None:
        """Record that the cell is about to run the statement `node` for the first time."""
        self._discard_external_call()
        self._last_calls.clear()
        self._earlier.take_paths(())  # This reads their state before `node` can change it.
        if isinstance(node, ast.For | ast.While | ast.Try):
            self._blocks.append(node)
        statements = [] if hasattr(node, "body") else self._list_indirect(node)
        direct = classify_statement(node, self._namespace)
        self.is_at_setter = bool(direct and direct.is_pure)
        if direct and direct.is_pure and direct.package not in self._read_packages:
            self._overwritten.setdefault(direct.package, set()).add(_make_label(direct))
        statements += filter(None, [direct])
        self.current_packages = [statement.package for statement in statements]
        for statement in statements:
            self._own.pop(statement.subject, None)
            bindings = {name: self._get_value(name) for name in statement.names}
            recorder = None
            if statement is direct and (statement.names or not statement.is_pure):
                recorder = ArgumentRecorder.from_statement(node, self._namespace)
            if recorder:
                self._exit_stack.callback(recorder.stop)
            self._own[statement.subject] = _OwnStatement(statement, node, bindings, recorder)
            if not statement.target:
                self._last_calls[statement.subject] = self._count_external_events()

    def restore_statements(self, nodes: Iterable[ast.stmt], stored: list[StoredStatement]) -> None:
        """Record the `nodes` that a resumed run had passed, whose effects were `stored`."""
        for node in nodes:
            self.record_statement(node)
        sources = {statement.get("source") for statement in stored}
        self._resumed_calls = {item["source"]: item["calls"] for item in stored if "calls" in item}
        self._own = {
            subject: own
            for subject, own in self._own.items()
            if own.statement.target or own.statement.source in sources
        }

    def stop(self) -> None:
        """Stop recording the arguments of calls."""
        self._exit_stack.close()

    def collect_inputs(self, reach: CodeReach) -> Inputs:
        """Return the inputs for the earlier statements that code with this `reach` depends on."""
        if not (get_history_length(self._namespace) or _get_script_path(self._namespace)):
            return {}
        inputs = {}
        for package in _list_packages(reach):
            overwritten = tuple(sorted(self._overwritten.get(package, ())))
            key = StatementsInput(package, self._is_call, overwritten).to_key()
            inputs[key] = self._earlier.compute_digest(package, overwritten)
        return inputs

    def collect_effects(self) -> list[StoredStatement]:
        """Return the statements that repeat what the run has done to libraries so far."""
        self._discard_external_call()
        self._problem = None
        stored: list[StoredStatement] = []
        looping_packages = set()
        for own in self._own.values():
            statement, node, bindings, _ = own
            value = _read_target(statement, self._namespace)
            if is_scalar(value) and (
                not _is_credential(statement) or value in self._secrets.sources
            ):
                stored.append(_store_statement(statement, target=statement.target, value=value))
                continue
            is_repeatable = statement.is_pure and all(
                self._get_value(name) is old_value for name, old_value in bindings.items()
            )
            if isinstance(node, ast.FunctionDef | ast.ClassDef):  # The decorator may replace it.
                is_repeatable &= is_user_definition(self._get_value(node.name))
            fields = {"source": statement.source} if is_repeatable else self._encode_effect(own)
            if self._is_inside(node, (ast.For, ast.While)):
                # It is not known which of two such statements ran last.
                fields = {} if statement.package in looping_packages else fields
                looping_packages.add(statement.package)
            if fields:
                is_guarded = self._is_inside(node, (ast.Try,))
                stored.append(_store_statement(statement, **fields, guarded=is_guarded))
            elif (
                statement.package not in self._ignore and "thread" not in statement.subject.lower()
            ):
                self._problem = (
                    f"line {node.lineno} changes {statement.package} in a way that a hit cannot "
                    "repeat; move it to an earlier cell"
                )
        return stored

    def list_changed_packages(self) -> list[str]:
        """Return the packages that the run's own statements have changed."""
        return [own.statement.package for own in self._own.values()]

    def list_subjects(self, package: str) -> list[str]:
        """Return what the run's own statements have set in `package`."""
        return [subject for subject, own in self._own.items() if own.statement.package == package]

    def get_uncacheable_reason(self) -> Reason | None:
        """Return why the result of `collect_effects` is incomplete, if it is."""
        return Reason(ReasonCode.CHANGED_INPUT, self._problem) if self._problem else None

    def _encode_effect(self, own: _OwnStatement) -> dict[str, Any]:
        """Return the fields that repeat `own` by the values that it evaluated, or none."""
        statement, node, _, recorder = own
        encode = partial(encode_value, namespace=self._namespace, secrets=self._secrets)
        earlier_calls = self._resumed_calls.get(statement.source, [])
        with suppress(UnsavableValueError):
            value = _read_target(statement, self._namespace)
            if value is not UNBOUND and not _is_credential(statement):
                name = statement.subject.rpartition(".")[2]
                return {"target": statement.target, "encoded_value": encode(value, name=name)}
            if recorder and (recorder.is_complete or (earlier_calls and not recorder.calls)):
                for arguments, keywords in recorder.calls:
                    self._secrets.infer_from_variables(recorder.name_arguments(arguments, keywords))
                return {
                    "source": statement.source,
                    "function": ast.unparse(cast("Any", node).value.func),
                    "calls": [*earlier_calls, *map(encode, recorder.calls)],
                }
        return {}

    def _list_indirect(self, node: ast.stmt) -> list[LibraryStatement]:
        """Return the statements in the functions that `node` calls, which a hit must repeat."""
        return [
            statement
            for statement in list_indirect_statements(node, self._namespace)
            # A hit imports the module again, and `ValueTracker` restores a watched package.
            if not statement.is_imported
            if statement.is_pure or not is_watched_package(statement.package)
        ]

    def _get_value(self, name: str) -> Any:
        return unwrap_hooked(lazy_imports.get_loaded_target(self._namespace.get(name, UNBOUND)))

    def _is_inside(self, node: ast.stmt, block_types: tuple[type, ...]) -> bool:
        blocks = (block for block in self._blocks if isinstance(block, block_types))
        return any(node in ast.walk(block) for block in blocks)

    def _discard_external_call(self) -> None:
        """Forget the last calls if they acted outside the process, since a hit must not do that."""
        for subject, event_count in self._last_calls.items():
            if self._count_external_events() != event_count:
                self._own.pop(subject, None)


def _list_packages(reach: CodeReach) -> list[str]:
    """Return the packages in `reach`. A native module such as `_csv` counts as its wrapper."""
    names = {name.lstrip("_") for name in reach.packages if is_library_module(name)}
    if SUBCLASSES_MARKER in reach.names:
        names.add(SUBCLASSES_NAME)
    return sorted(names - UNTRACKED_PACKAGES)
