"""The entry points of `%load_ext nbcheckpoint` and `%unload_ext nbcheckpoint`."""

import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from nbcheckpoint.cache.context import context_providers, run_cell_end_callbacks
from nbcheckpoint.errors import CheckpointError
from nbcheckpoint.formatting import format_list
from nbcheckpoint.notebook.cell_sources import get_source_history
from nbcheckpoint.notebook.magic_line import remove_magic_line
from nbcheckpoint.notebook.magics import CheckpointMagics
from nbcheckpoint.notebook.quiet import QuietMode
from nbcheckpoint.notebook.session import EXTENSION_NAME, NotebookSession, get_session
from nbcheckpoint.remote.sync import fetch_view, resume_pending_uploads
from nbcheckpoint.remote.warning_queue import warning_handlers
from nbcheckpoint.serialization.secrets import prompted_secrets
from nbcheckpoint.settings import get_boolean_setting
from nbcheckpoint.storage.autosaves import is_autosave_index
from nbcheckpoint.storage.manifest import CheckpointStatus
from nbcheckpoint.tracking.call_events import reserve_tool_id
from nbcheckpoint.tracking.dispatcher import ProcessSubscription, subscribe
from nbcheckpoint.tracking.hooks import Hook, HookedCall
from nbcheckpoint.tracking.random_state import track_seeding
from nbcheckpoint.tracking.reader_hooks import track_readers
from nbcheckpoint.tracking.setter_calls import watch_libraries
lazy from nbcheckpoint.restore.operations import select_latest_rows

_CLEANUP_META_KEY = "nbcheckpoint_cleanup"
_GETPASS_ASSIGNMENT_PATTERN = re.compile(r"(\w+)\s*=[^\n=]*\bgetpass\(")


def load_ipython_extension(shell: InteractiveShell) -> None:
    """Register the magics in `shell`, and start autosave if it is on for the notebook."""
    if EXTENSION_NAME in shell.meta:  # The sidebar has loaded it.
        with suppress(OSError, CheckpointError):
            _suggest_restore(get_session(shell))
        return
    reserve_tool_id()
    session = shell.meta[EXTENSION_NAME] = NotebookSession(shell)
    cleanup = shell.meta[_CLEANUP_META_KEY] = ExitStack()
    magics = CheckpointMagics(session)
    magics.register_magics()
    cleanup.callback(magics.unregister_magics)
    registrations: list[tuple[list[Any], Any]] = [
        (shell.input_transformer_manager.cleanup_transforms, remove_magic_line),
        (shell.ast_transformers, session),
        (shell.Completer.custom_matchers, magics.complete_line),
        (context_providers, session.create_context),
        (warning_handlers, partial(session.show_notice, is_warning=True)),
    ]
    for registry, member in registrations:
        registry.append(member)
        cleanup.callback(registry.remove, member)
    quiet_mode = QuietMode(shell, lambda: session.directory)
    cleanup.callback(quiet_mode.detach_shell)
    event_handlers: list[tuple[str, Callable[[Any], None]]] = [
        ("pre_run_cell", get_source_history(shell).record_cell),
        ("pre_run_cell", session.handle_cell_start),
        ("post_run_cell", session.handle_cell_end),
        ("post_run_cell", lambda _: run_cell_end_callbacks()),
        ("post_run_cell", quiet_mode.handle_cell_end),
    ]
    for event, handler in event_handlers:
        shell.events.register(event, handler)
        cleanup.callback(shell.events.unregister, event, handler)
    earlier_sources = list(shell.user_ns.get("_ih", ()))
    cleanup.callback(watch_libraries(shell.user_ns))
    cleanup.callback(track_seeding(earlier_sources).close)
    cleanup.callback(track_readers().close)
    cleanup.callback(_track_prompted_secrets(shell, earlier_sources).close)
    with suppress(OSError, CheckpointError):  # The first checkpointed cell reports the error.
        _suggest_restore(session)
    session.autosave.apply_setting()
    cleanup.callback(session.autosave.stop_saving)


def unload_ipython_extension(shell: InteractiveShell) -> None:
    """Remove everything that `load_ipython_extension` registered in `shell`."""
    shell.meta.pop(_CLEANUP_META_KEY).close()
    del shell.meta[EXTENSION_NAME]


def _track_prompted_secrets(
    shell: InteractiveShell, earlier_sources: list[str]
) -> ProcessSubscription:
    """Treat the results of `getpass` as secrets, also those of the cells `earlier_sources`."""

    def add_secret(value: object) -> None:
        if isinstance(value, str) and value:
            prompted_secrets.add(value)

    def record_result(call: HookedCall) -> None:
        add_secret(call.result)

    for name in _GETPASS_ASSIGNMENT_PATTERN.findall("\n".join(earlier_sources)):
        add_secret(shell.user_ns.get(name))
    # A kernel replaces `getpass.getpass` with its own method for each cell.
    hooks = [Hook("ipykernel.kernelbase", "Kernel.getpass", record_result, is_after=True)]
    if not hasattr(shell, "kernel"):
        hooks.append(Hook("getpass", "getpass", record_result, is_after=True))
    return subscribe(hooks)


def _suggest_restore(session: NotebookSession) -> None:
    """Resume pending uploads, and list the saved variables that the kernel does not have."""
    if get_boolean_setting("DISABLE"):
        return
    scope = session.scope
    resume_pending_uploads(scope.store)
    if not scope.store.read_journal(scope.notebook):  # It may have run on another machine.
        scope = replace(scope, store=fetch_view(scope.store, scope.notebook))
        if not scope.store.read_journal(scope.notebook):
            return
    rows = [
        row
        for row in select_latest_rows(scope.select_rows())
        if not row.current.load_error and row.current.status is not CheckpointStatus.INVALIDATED
    ]
    saved_names = dict.fromkeys(
        variable["name"]
        for row in rows
        for version in (row.versions if is_autosave_index(row.current) else [row.current])
        for variable in version.summary.variables
    )
    if missing_names := [name for name in saved_names if name not in session.shell.user_ns]:
        row_names = format_list(dict.fromkeys(row.name for row in rows))
        session.show_notice(
            f"`%checkpoints restore` can load {format_list(missing_names)}, from {row_names}"
        )
