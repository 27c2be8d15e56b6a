"""Which functions are intercepted, from the start of a cell until its end.

A function that exists is found by a search from the code that is about to run. One that is created
later is found through a `sys.monitoring` event on the instruction after its creation.
"""

import dis
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from types import CodeType, FrameType, FunctionType
from typing import Any
from weakref import WeakSet

from nbcheckpoint._cpython import find_new_function, get_frame
from nbcheckpoint.background import Timer, register_fork_lock, start_timer
from nbcheckpoint.cache.call_routing import routers
from nbcheckpoint.calls.discovery import (
    can_intercept,
    find_user_functions,
    is_user_namespace,
    list_named_values,
)
from nbcheckpoint.calls.trampoline import (
    CallHandler,
    hide_trampolines,
    install_trampoline,
    remove_trampoline,
    route_to_body,
)
from nbcheckpoint.serialization.scopes import Namespace, get_library_directories
from nbcheckpoint.tracking.dispatcher import subscribe
from nbcheckpoint.tracking.hooks import Arguments, Hook, HookedCall, is_tracking, suspend_tracking

_TOOL_ID = 3  # `sys.monitoring` reserves 0, 1, 2 and 5 for debuggers, coverage and profilers.
_INSTRUCTION_EVENT = sys.monitoring.events.INSTRUCTION
_CREATION_OPNAMES = ("SET_FUNCTION_ATTRIBUTE", "EXTENDED_ARG")  # They complete `MAKE_FUNCTION`.
_RELEASE_SECONDS = 0.1
# Finding a new function is slower than a cheap call, so code that creates many is released.
_MAX_UNCALLED_FUNCTIONS = 200

_lock = threading.RLock()
register_fork_lock(_lock)


class FunctionGroup:
    """The functions of `interceptor` that have equal code, such as the closures of one `def`.

    Attributes:
        handler: Receives their calls.
        functions: The known members.
        is_released: The members run their own code for now.
    """

    handler: CallHandler

    def __init__(self, interceptor: Interceptor) -> None:
        self.functions = WeakSet[FunctionType]()
        self.is_released = False
        self._uncalled_count = 0  # members that were created since the last call
        self._last_call_count = 0
        self._interceptor = interceptor

    def count_creation(self) -> None:
        """Count a new member, and release the group if its members are created but not called."""
        if self._last_call_count != self.handler.call_count:
            self._last_call_count = self.handler.call_count
            self._uncalled_count = 0
        self._uncalled_count += 1
        if self._uncalled_count > _MAX_UNCALLED_FUNCTIONS:
            self._uncalled_count = 0
            self.release_briefly()

    def release_briefly(self) -> None:
        """Let the members run at full speed for `_RELEASE_SECONDS`."""
        self._interceptor.release_group(self, is_temporary=True)


class Interceptor:
    """The trampolines in the user's functions, between `start` and `stop`.

    Args:
        namespace: The notebook's globals.
        create_handler: Returns the handler for a function's code and its group.
    """

    def __init__(
        self, namespace: Namespace, create_handler: Callable[[CodeType, FunctionGroup], CallHandler]
    ) -> None:
        self._namespace = namespace
        self._create_handler = create_handler
        self._is_active = False
        self._can_watch = False
        self._is_compiling = False
        self._exit_stack = ExitStack()
        self._groups: dict[tuple[CodeType, str], FunctionGroup] = {}
        self._intercepted_groups: set[FunctionGroup] = set()
        self._paused_groups: set[FunctionGroup] = set()  # until the timer expires
        self._suspended_groups: set[FunctionGroup] = set()  # until `torch.compile` returns
        self._timer: Timer | None = None
        self._last_statement: CodeType | None = None
        self._skipped_filenames = ("<frozen ", "<string>", *get_library_directories())
        # By the id of code: that code, and the code of the function that precedes each offset.
        self._creation_sites: dict[int, tuple[CodeType, dict[int, CodeType]]] = {}
        self._muted_code_ids: set[int] = set()

    def start(self) -> None:
        """Intercept the functions that code reaches from now on."""
        exit_stack = self._exit_stack
        exit_stack.enter_context(hide_trampolines())
        with suppress(ValueError):  # Another tool, or a cell in another subshell, has the id.
            sys.monitoring.use_tool_id(_TOOL_ID, "nbcheckpoint")
            exit_stack.callback(sys.monitoring.free_tool_id, _TOOL_ID)
            sys.monitoring.register_callback(_TOOL_ID, _INSTRUCTION_EVENT, self._handle_instruction)
            self._can_watch = True
        hook = Hook("torch._dynamo.eval_frame", "_maybe_set_eval_frame", self._handle_compiler)
        exit_stack.callback(subscribe([hook], {"exec": self._handle_exec}).close)
        routers.append(self)
        exit_stack.callback(routers.remove, self)
        self._is_active = True

    def stop(self) -> None:
        """Give each function its own code back, and remove all hooks. This is idempotent."""
        with _lock:
            self._is_active = False
            for group in list(self._intercepted_groups):
                self.release_group(group, is_temporary=False)
            for code, _ in self._creation_sites.values():
                sys.monitoring.set_local_events(_TOOL_ID, code, 0)
            self._creation_sites.clear()
            self._last_statement = None
        if self._timer:
            self._timer.cancel()
        self._exit_stack.close()

    def intercept_reachable(self, roots: Iterable[Any]) -> None:
        """Intercept the user's functions that `roots` can reach."""
        # Another thread may change a container. The function is then not cached.
        with suppress(Exception), suspend_tracking():
            for function in find_user_functions(roots):
                self.watch_code(function.__code__)
                self._add_function(function)

    def search_again(self) -> None:
        """Repeat the search from the running statement, whose variables have been restored."""
        if statement := self._last_statement:
            self.intercept_reachable(list_named_values(statement, self._namespace))

    def route_call(self, function: FunctionType, body: Callable[..., Any]) -> Callable[..., Any]:
        """Return a callable that is cached as `function` is, and that runs `body` on a miss."""
        with suspend_tracking():
            return route_to_body(function, body)

    def watch_code(self, code: CodeType) -> None:
        """Intercept the functions that `code`, and the code nested in it, create."""
        nested_codes = [constant for constant in code.co_consts if type(constant) is CodeType]
        if not (nested_codes and self._can_watch) or id(code) in self._creation_sites:
            return
        for nested_code in nested_codes:
            self.watch_code(nested_code)
        sites = _find_creation_sites(code) if any(map(can_intercept, nested_codes)) else {}
        with _lock:
            if self._is_active:
                self._creation_sites[id(code)] = code, sites
                if sites:
                    sys.monitoring.set_local_events(_TOOL_ID, code, _INSTRUCTION_EVENT)

    def release_group(self, group: FunctionGroup, *, is_temporary: bool) -> None:
        """Remove the trampolines of `group`. If `is_temporary`, a timer installs them again."""
        with _lock, suspend_tracking():
            group.is_released = True
            self._intercepted_groups.discard(group)
            for function in list(group.functions):
                remove_trampoline(function)
            if is_temporary and self._is_active:
                if not self._paused_groups:
                    self._timer = start_timer("calls", _RELEASE_SECONDS, self._resume_paused_groups)
                self._paused_groups.add(group)

    def _add_function(self, function: FunctionType) -> FunctionGroup | None:
        """Add `function` to its group, and return that, unless it cannot be intercepted."""
        code = function.__code__
        with _lock:
            if not (self._is_active and can_intercept(code)):
                return None
            group = self._groups.get((code, code.co_filename))
            if group is None:
                group = self._groups[code, code.co_filename] = FunctionGroup(self)
                group.handler = self._create_handler(code, group)
            group.functions.add(function)
            if not (group.is_released or self._is_compiling):
                self._intercepted_groups.add(group)
                install_trampoline(function, group.handler)
            return group

    def _intercept_groups(self, groups: set[FunctionGroup]) -> None:
        """Install the trampolines of the released `groups`, and clear that set."""
        while groups and self._is_active:
            group = groups.pop()
            group.is_released = False
            for function in list(group.functions):
                self._add_function(function)  # Its code may have been replaced.

    def _resume_paused_groups(self) -> None:
        with _lock:
            if self._is_compiling:
                self._suspended_groups |= self._paused_groups
                self._paused_groups.clear()
            self._intercept_groups(self._paused_groups)
            while self._muted_code_ids and self._is_active:
                code, _ = self._creation_sites[self._muted_code_ids.pop()]
                for events in (0, _INSTRUCTION_EVENT):  # This enables the disabled instructions.
                    sys.monitoring.set_local_events(_TOOL_ID, code, events)

    def _handle_exec(self, arguments: Arguments, frame: FrameType) -> None:
        """Watch the body of a local module, or search from a statement of the notebook."""
        code = arguments[0]
        if type(code) is not CodeType or code.co_filename.startswith(self._skipped_filenames):
            return
        self.watch_code(code)
        if not str(frame.f_globals.get("__name__")).startswith("importlib"):
            self._last_statement = code
            self.search_again()

    def _handle_instruction(self, code: CodeType, offset: int) -> object:
        """Intercept the function that `code` has created just before `offset`, if it has."""
        _, sites = self._creation_sites.get(id(code), (None, {}))
        if offset not in sites:
            return sys.monitoring.DISABLE
        if not (is_tracking() and is_user_namespace(get_frame(1).f_globals)):
            return None
        function = find_new_function(sites[offset])
        with suspend_tracking():
            group = self._add_function(function) if function else None
        if group is None:
            return None
        group.count_creation()
        if not group.is_released:
            return None
        self._muted_code_ids.add(id(code))
        return sys.monitoring.DISABLE

    def _handle_compiler(self, call: HookedCall) -> None:
        """Remove all trampolines while `torch.compile` runs, since it reads the running code."""
        is_compiling = bool(call.arguments) and call.arguments[0] is not None
        with _lock:
            self._is_compiling = is_compiling
            if not is_compiling:
                self._intercept_groups(self._suspended_groups)
                return
            for group in list(self._intercepted_groups):
                is_in_use = group.handler.is_in_use
                self.release_group(group, is_temporary=not is_in_use)
                if is_in_use:
                    self._suspended_groups.add(group)


def _find_creation_sites(code: CodeType) -> dict[int, CodeType]:
    """Return the code of each function to intercept that `code` creates, by the next offset."""
    sites = {}
    constant: Any = None
    has_created_function = False
    for instruction in dis.get_instructions(code):
        if has_created_function and instruction.opname not in _CREATION_OPNAMES:
            has_created_function = False
            if type(constant) is CodeType and can_intercept(constant):
                sites[instruction.offset] = constant
        if instruction.opname == "LOAD_CONST":
            constant = instruction.argval
        has_created_function |= instruction.opname == "MAKE_FUNCTION"
    return sites
