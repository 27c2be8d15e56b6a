"""The REST routes that `docs/sidebar.md` describes, and the notebooks that a request may use."""

import asyncio
import json
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from http import HTTPStatus
from pathlib import Path
from typing import TypedDict
from urllib.parse import quote

from jupyter_core.paths import is_hidden
from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler
from tornado.web import HTTPError, authenticated

from nbcheckpoint.errors import CheckpointError
from nbcheckpoint.management import operations
from nbcheckpoint.management.clean import (
    PanelCleanReport,
    StoreSize,
    clean_old_versions,
)
from nbcheckpoint.management.listing import (
    PANEL_FORMAT,
    RowAction,
    RowContents,
    describe_row_contents,
    describe_run_outcome,
    encode_panel_rows,
)
from nbcheckpoint.management.listing_index import list_row_summaries
from nbcheckpoint.management.notebooks import identify_notebook
from nbcheckpoint.management.operations import STORE_ACTIONS, CommandScope, apply_action
from nbcheckpoint.remote.sync import open_store
from nbcheckpoint.remote.warning_queue import collect_warnings
from nbcheckpoint.storage.catalog import list_rows
from nbcheckpoint.storage.retention import FileSizes
from nbcheckpoint.storage.store import Store
from nbcheckpoint.storage.switches import Switch

# The key in the server's settings of the lock that is held while a notebook's checkpoints move.
CONTENTS_LOCK_SETTING = "nbcheckpoint_contents_lock"


class NotServedError(CheckpointError):
    """The server does not serve a notebook. The message does not reveal whether it exists."""

    def __init__(self, notebook: str) -> None:
        super().__init__(
            f"{notebook!r} is not a file under this server's root directory, so its checkpoints "
            "are not shown. Run `%checkpoints panel` in that notebook instead."
        )


class SwitchResponse(TypedDict):
    """The response of the `autosave` and `autocache` routes."""

    file: str
    autosave: bool
    autocache: bool


class ListFields(SwitchResponse, StoreSize):
    """The response of the `list` route, except for its `rows`."""

    store: str
    notebook: str


@dataclass(frozen=True)
class ServedNotebook:
    """The notebook that a request names, and the part of its store that the server may expose."""

    root_directory: Path
    path: Path

    @classmethod
    def from_api_path(
        cls, root_directory: str, api_path: str, *, allow_hidden: bool
    ) -> ServedNotebook:
        """Resolve `api_path` as the contents API does, which follows symlinks under the root.

        Raises:
            NotServedError: It is not a file under `root_directory`, or it is hidden and
                `allow_hidden` is false.
        """
        root = Path(os.path.abspath(root_directory))
        path = Path(os.path.normpath(root / api_path))
        if not (path.is_relative_to(root) and os.path.isfile(path)):
            raise NotServedError(api_path)
        if not allow_hidden and is_hidden(path, root):
            raise NotServedError(api_path)
        return cls(root, path)

    @cached_property
    def store(self) -> Store:
        """The store of the notebook."""
        return open_store(self.path.parent)

    def get_scope(self, owner: str | None = None) -> CommandScope:
        """Return the scope of this notebook, or of the one that the store names `owner`.

        Raises:
            NotServedError: `owner` is outside the root directory.
        """
        if owner and not self._is_served(owner):
            raise NotServedError(owner)
        return CommandScope(self.store, owner or self.store.get_notebook_name(self.path))

    def describe_switches(self) -> SwitchResponse:
        """Return which switches are on for the notebook."""
        scope = self.get_scope()
        return {
            "file": str(self.path),
            "autosave": operations.is_notebook_switch_on(scope, Switch.AUTOSAVE),
            "autocache": operations.is_notebook_switch_on(scope, Switch.AUTOCACHE),
        }

    def set_switch(self, switch: Switch, is_enabled: bool) -> SwitchResponse:
        """Turn `switch` on or off for the notebook, and return the new state."""
        operations.set_notebook_switch(self.get_scope(), switch, is_enabled)
        return self.describe_switches()

    def encode_listing(self) -> str:
        """Return the JSON of a `ListFields`, with the served rows of the store as `rows`."""
        rows = list_row_summaries(self.store, None, PANEL_FORMAT)
        notebooks = self._select_served_notebooks(row.notebook for row in rows)
        rows = [row for row in rows if row.notebook in notebooks]
        file_sizes: FileSizes = {}
        for row in rows:
            file_sizes |= row.file_sizes
        fields: ListFields = {
            **self.describe_switches(),
            "store": str(self.store.root),
            "notebook": self.store.get_notebook_name(self.path),
            "bytes": sum(file_sizes.values()),
            "limit": self.store.settings.max_size,
        }
        return f'{json.dumps(fields)[:-1]}, "rows": {encode_panel_rows(self.store, rows)}}}'

    def plan_cleaning(self) -> PanelCleanReport:
        """Report which served versions could be deleted."""
        return clean_old_versions(CommandScope(self.store), self._list_served_ids(), dry_run=True)

    def clean_versions(self, ids: set[str]) -> PanelCleanReport:
        """Delete the served versions among `ids` that can still be deleted, and report them."""
        served_ids = self._list_served_ids() & ids
        return clean_old_versions(CommandScope(self.store), served_ids, dry_run=False)

    def _list_served_ids(self) -> set[str]:
        rows = list_rows(self.store)  # An index must not decide what is deleted.
        notebooks = self._select_served_notebooks(row.notebook for row in rows)
        return {version.id for row in rows if row.notebook in notebooks for version in row.versions}

    def _select_served_notebooks(self, notebooks: Iterable[str]) -> set[str]:
        return set(filter(self._is_served, set(notebooks)))

    def _is_served(self, notebook: str) -> bool:
        # With the `dir` setting, a store may also hold notebooks from outside the root directory.
        path = self.store.get_notebook_path(notebook)
        return any(map(path.is_relative_to, self._resolved_directories))

    @cached_property
    def _resolved_directories(self) -> list[Path]:
        return [self.root_directory.resolve(), self.path.parent.resolve()]


class _StoreHandler(APIHandler):
    """The base of the handlers. The query argument `notebook` selects the store."""

    # Checkpoints hold a notebook's results, so they require the same permissions as the notebook.
    auth_resource = "contents"

    async def send_result(self, operation: Callable[[ServedNotebook], object]) -> None:
        """Run `operation` on a thread, and send its result as JSON."""
        await self.send_json(lambda notebook: json.dumps(operation(notebook)))

    async def send_json(self, operation: Callable[[ServedNotebook], str]) -> None:
        """Run `operation` on a thread, as the disk may be slow, and send its JSON text."""
        api_path = self.get_query_argument("notebook", strip=False)
        contents_manager = self.contents_manager

        def resolve_notebook() -> ServedNotebook:
            notebook = ServedNotebook.from_api_path(
                contents_manager.root_dir, api_path, allow_hidden=contents_manager.allow_hidden
            )
            identify_notebook(notebook.path)
            return notebook

        # Each warning is emitted only once, so it must reach the client and not just the log.
        with collect_warnings() as warnings:
            try:
                async with self.settings[CONTENTS_LOCK_SETTING]:
                    notebook = await asyncio.to_thread(resolve_notebook)
                body = await asyncio.to_thread(operation, notebook)
            except NotServedError as error:
                body = self._prepare_error(HTTPStatus.NOT_FOUND, str(error))
            except CheckpointError as error:
                body = self._prepare_error(HTTPStatus.BAD_REQUEST, str(error))
            except OSError as error:
                message = f"The store could not be used: {error}"
                body = self._prepare_error(HTTPStatus.INTERNAL_SERVER_ERROR, message)
        if warnings:  # A header suits every response, including one without a body.
            self.set_header("Nbcheckpoint-Warnings", quote(json.dumps(warnings)))
        await self.finish(body)

    def get_row_arguments(self) -> tuple[str | None, str]:
        """Return the query arguments `owner` (the row's notebook, if it is another) and `name`."""
        return self.get_query_argument("owner", None, strip=False), self.get_query_argument("name")

    def get_body_field[T](self, name: str, expected_type: type[T]) -> T:
        """Return the field `name` of the JSON body; respond 400 unless it has `expected_type`."""
        body = self.get_json_body()
        value = body.get(name) if isinstance(body, dict) else None
        if not isinstance(value, expected_type):
            message = f"The body must have a field {name} of type {expected_type.__name__}."
            raise HTTPError(HTTPStatus.BAD_REQUEST, message)
        return value

    def _prepare_error(self, status: HTTPStatus, message: str) -> str:
        """Set the response's `status`, and return the body for `message`."""
        self.set_status(status)
        return json.dumps({"problem": message})


class ListHandler(_StoreHandler):
    """The route that lists the rows of a store."""

    _track_activity = False  # An open sidebar polls, which must not keep an idle server alive.

    @authenticated
    @authorized
    async def get(self) -> None:
        await self.send_json(ServedNotebook.encode_listing)


class ShowHandler(_StoreHandler):
    """The route that returns the contents of one row."""

    @authenticated
    @authorized
    async def get(self) -> None:
        owner, name = self.get_row_arguments()

        def describe_contents(notebook: ServedNotebook) -> RowContents:
            row = notebook.get_scope(owner).select_rows([name])[-1]
            return describe_row_contents(notebook.store, row)

        await self.send_result(describe_contents)


class OutcomeHandler(_StoreHandler):
    """The route that reports how a run ended, with its recorded outputs."""

    _track_activity = False

    @authenticated
    @authorized
    async def get(self) -> None:
        name = self.get_query_argument("name")
        try:
            started_at = float(self.get_query_argument("started"))
        except ValueError:
            raise HTTPError(HTTPStatus.BAD_REQUEST, "started must be a Unix time.") from None
        await self.send_result(
            lambda notebook: describe_run_outcome(
                notebook.get_scope().select_rows(), name, started_at
            )
        )


class ActionHandler(_StoreHandler):
    """The routes that apply one of `STORE_ACTIONS` to a row."""

    @authenticated
    @authorized
    async def post(self, action: str) -> None:
        owner, name = self.get_row_arguments()
        await self.send_result(
            lambda notebook: apply_action(RowAction(action), notebook.get_scope(owner), [name])
        )


class CleanHandler(_StoreHandler):
    """The route that lists old versions (GET), and deletes those that were confirmed (POST)."""

    @authenticated
    @authorized
    async def get(self) -> None:
        await self.send_result(ServedNotebook.plan_cleaning)

    @authenticated
    @authorized
    async def post(self) -> None:
        ids = set(map(str, self.get_body_field("ids", list)))
        await self.send_result(lambda notebook: notebook.clean_versions(ids))


class SwitchHandler(_StoreHandler):
    """The routes that read and change a notebook's switches."""

    @authenticated
    @authorized
    async def get(self, _switch: str) -> None:
        await self.send_result(ServedNotebook.describe_switches)

    @authenticated
    @authorized
    async def post(self, switch: str) -> None:
        is_enabled = self.get_body_field("on", bool)
        await self.send_result(lambda notebook: notebook.set_switch(Switch(switch), is_enabled))


# The handler for each URL pattern under `nbcheckpoint/`.
ROUTES = {
    "list": ListHandler,
    "show": ShowHandler,
    "outcome": OutcomeHandler,
    "clean": CleanHandler,
    f"({'|'.join(Switch)})": SwitchHandler,
    f"({'|'.join(STORE_ACTIONS)})": ActionHandler,
}
