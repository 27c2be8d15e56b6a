"""The table of URL schemes and their backends."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from nbcheckpoint.errors import RemoteError
from nbcheckpoint.formatting import format_list
from nbcheckpoint.remote.backends.base import Backend
from nbcheckpoint.remote.url import RemoteURL, parse_url

# The client libraries are optional, so each backend is imported at its first use.
lazy from nbcheckpoint.remote.backends.dynamodb import DynamoDBBackend
lazy from nbcheckpoint.remote.backends.filesystem import FilesystemBackend
lazy from nbcheckpoint.remote.backends.object_store import ObjectStoreBackend
lazy from nbcheckpoint.remote.backends.postgresql import PostgreSQLBackend
lazy from nbcheckpoint.remote.backends.redis import RedisBackend


@dataclass(frozen=True)
class BackendSpec:
    """The backend for one URL scheme.

    Attributes:
        load_class: A function that returns the backend's class, and so triggers its lazy import.
        extra: The extra of nbcheckpoint that installs the client library.
        aliases: Other accepted spellings of the scheme.
        is_database: Whether the URL's path names a database, so that the `prefix` option, not
            the path, separates remotes.
    """

    load_class: Callable[[], Callable[[RemoteURL], Backend]]
    extra: str | None = None
    aliases: tuple[str, ...] = ()
    is_database: bool = False


BACKENDS = {
    "s3": BackendSpec(lambda: ObjectStoreBackend, extra="s3"),
    "gs": BackendSpec(lambda: ObjectStoreBackend, extra="gcs", aliases=("gcs",)),
    "az": BackendSpec(lambda: ObjectStoreBackend, extra="azure", aliases=("azure",)),
    "postgresql": BackendSpec(
        lambda: PostgreSQLBackend, extra="postgresql", aliases=("postgres",), is_database=True
    ),
    "redis": BackendSpec(lambda: RedisBackend, extra="redis", is_database=True),
    "rediss": BackendSpec(lambda: RedisBackend, extra="redis", is_database=True),
    "dynamodb": BackendSpec(lambda: DynamoDBBackend, extra="dynamodb"),
    "file": BackendSpec(lambda: FilesystemBackend),
}


def resolve_remote_url(setting: str, subdirectory: str = "") -> RemoteURL:
    """Return the URL of the remote that `setting` names, with the scheme's canonical spelling.

    Args:
        setting: The value of the `REMOTE` setting.
        subdirectory: A relative path that selects a separate remote nested in that one.

    Raises:
        RemoteError: `setting` is malformed, or no backend supports its scheme.
    """
    url = parse_url(setting)
    url = replace(url, scheme=_resolve_scheme(url.scheme))
    if not subdirectory:
        return url
    if BACKENDS[url.scheme].is_database:
        return replace(url, options=url.options | {"prefix": f"{url.key_prefix}/{subdirectory}"})
    return replace(url, path=f"{url.path}/{subdirectory}")


def create_backend(url: RemoteURL) -> Backend:
    """Return a new backend for `url`, which is a result of `resolve_remote_url`.

    Raises:
        RemoteError: The backend's client library is not installed.
    """
    spec = BACKENDS[url.scheme]
    try:
        return spec.load_class()(url)
    except ImportError as error:
        library_name = (error.name or "a library").partition(".")[0]
        raise RemoteError(
            f"it needs {library_name}, which nbcheckpoint's `{spec.extra}` extra "
            f'installs: pip install "nbcheckpoint[{spec.extra}]"'
        ) from None


def _resolve_scheme(scheme: str) -> str:
    """Return the key of `BACKENDS` that is `scheme` or has it as an alias."""
    for canonical_scheme, spec in BACKENDS.items():
        if scheme == canonical_scheme or scheme in spec.aliases:
            return canonical_scheme
    supported = format_list((f"{name}://" for name in BACKENDS), max_items=None)
    raise RemoteError(
        f"the scheme {scheme}:// is not supported; the supported schemes are {supported}"
    )
