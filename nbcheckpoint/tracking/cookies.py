"""Tracks the cookies that a run sets on the HTTP clients among its inputs, and sets them again.

Cookies are credentials, so they are stored encrypted. They are not inputs, since services use them
for tracking too.
"""

import json
import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple
lazy from http.cookiejar import Cookie, CookieJar
lazy from http.cookies import Morsel

from nbcheckpoint.serialization.adapters.resources import ClientAdapter
from nbcheckpoint.serialization.object_graph import ObjectGraph
from nbcheckpoint.serialization.scopes import Scopes
from nbcheckpoint.serialization.secret_inference import MIN_SECRET_LENGTH
from nbcheckpoint.serialization.secrets import SecretRegistry
from nbcheckpoint.tracking.hooks import Hook, HookedCall

# The `variable` that holds a client, the `index` of its jar among those in that variable, and the
# encrypted JSON of its changed `cookies`.
type StoredCookies = dict[str, Any]
# The attributes of each cookie, by its domain, path and name.
type _Cookies = dict[tuple[str, str, str], dict[str, Any]]

_JAR_METHODS = {
    "http.cookiejar": ("set_cookie", "clear"),
    "aiohttp.cookiejar": ("update_cookies", "update_cookies_from_headers", "clear"),
}


class _InitialJar(NamedTuple):
    reference: weakref.ref[Any]  # It removes this entry when the jar is freed.
    cookies: _Cookies


class CookieTracker:
    """Finds the cookies that one run adds, replaces or deletes in a cookie jar."""

    def __init__(self) -> None:
        self._initial_jars: dict[int, _InitialJar] = {}  # by the id of each jar that it changed

    def create_hooks(self) -> list[Hook]:
        """Return the hooks for the methods through which every change of a jar goes."""
        return [
            Hook(module, f"CookieJar.{name}", self._handle_change)
            for module, names in _JAR_METHODS.items()
            for name in names
        ]

    def collect_changes(
        self, graphs: Mapping[str, ObjectGraph], secrets: SecretRegistry
    ) -> list[StoredCookies]:
        """Return the changes to the clients in the input variables that have these `graphs`.

        The cookies are added to `secrets`, since a saved response repeats them in its headers.
        """
        changes = []
        initial_jars = self._initial_jars.copy()
        for name, graph in graphs.items():
            for index, jar in enumerate(_iter_jars(graph) if initial_jars else ()):
                if initial := initial_jars.pop(id(jar), None):
                    old, new = initial.cookies, _read_cookies(jar)
                    values = (str(cookie["value"]) for cookie in new.values())
                    secrets.inferred_secrets.update(
                        value for value in values if len(value) >= MIN_SECRET_LENGTH
                    )
                    keys = [key for key in old | new if old.get(key) != new.get(key)]
                    if cookies := [(key, new.get(key)) for key in keys]:
                        text = secrets.encrypt_text(json.dumps(cookies))
                        changes.append({"variable": name, "index": index, "cookies": text})
        return changes

    def _handle_change(self, call: HookedCall) -> None:
        jar, jars = call.arguments[0], self._initial_jars
        if (jar_id := id(jar)) not in jars:
            reference = weakref.ref(jar, lambda _: jars.pop(jar_id, None))
            jars[jar_id] = _InitialJar(reference, _read_cookies(jar))


def apply_cookie_changes(changes: Iterable[StoredCookies], scopes: Scopes) -> None:
    """Repeat the decrypted `changes` on the clients in the variables of `scopes`."""
    for change in changes:
        graph = ObjectGraph(scopes.get_value(change["variable"]), SecretRegistry({}))
        index = change["index"]
        for jar in list(_iter_jars(graph))[index : index + 1]:  # The run may have deleted it.
            for key, attributes in json.loads(change["cookies"]):
                if not isinstance(jar, CookieJar):
                    _set_aiohttp_cookie(jar, key, attributes)
                elif attributes:
                    jar.set_cookie(Cookie(rest=attributes.pop("_rest"), **attributes))
                else:
                    with suppress(KeyError):
                        jar.clear(*key)


def _iter_jars(graph: ObjectGraph) -> Iterator[Any]:
    """Yield the jar of each client in `graph`. httpx wraps its jar."""
    for client, adapter in graph.list_adapted_nodes():
        if isinstance(adapter, ClientAdapter):
            cookies = getattr(client, "cookies", getattr(client, "cookie_jar", None))
            yield getattr(cookies, "jar", cookies)


def _read_cookies(jar: Any) -> _Cookies:
    if not isinstance(jar, CookieJar):
        return _read_aiohttp_cookies(jar)
    with vars(jar)["_cookies_lock"]:
        return {(cookie.domain, cookie.path, cookie.name): vars(cookie).copy() for cookie in jar}


def _read_aiohttp_cookies(jar: Any) -> _Cookies:
    """Return the cookies in aiohttp's `jar`. One that is sent only to its host has no domain."""
    host_only_keys = jar.host_only_cookies
    return {
        (*location, name): {"value": morsel.value, "coded_value": morsel.coded_value}
        | {"fields": dict(morsel) | ({"domain": ""} if (*location, name) in host_only_keys else {})}
        for location, morsels in jar.cookies.items()
        for name, morsel in morsels.items()
    }


def _set_aiohttp_cookie(jar: Any, key: list[str], attributes: dict[str, Any] | None) -> None:
    """Give the cookie with `key` in aiohttp's `jar` these `attributes`, or delete it."""
    domain, path, name = key
    if not attributes:
        deleted = jar.cookies.get((domain, path), {}).get(name)
        jar.clear(lambda morsel: morsel is deleted)
        return
    morsel: Any = Morsel()
    # `Morsel.set` rejects some names that aiohttp accepts.
    morsel.__setstate__({"key": name} | attributes)
    morsel.update(attributes["fields"])
    url_class = sys.modules["yarl"].URL
    url = url_class.build(scheme="https", host=domain) if domain else url_class()
    jar.update_cookies({name: morsel}, url)
