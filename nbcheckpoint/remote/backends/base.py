"""The interface that each backend implements."""

from abc import ABC, abstractmethod

from nbcheckpoint.storage.checksums import BytesLike

CONNECT_TIMEOUT_SECONDS = 5
# The upper limit for one request. `connection` detects an unresponsive remote much earlier.
REQUEST_TIMEOUT_SECONDS = 900
# The age at which the temporary objects of an interrupted upload are deleted.
ABANDONED_UPLOAD_SECONDS = 24 * 3600

# The size in bytes of each object under a prefix, by its key relative to that prefix.
type Listing = dict[str, int]


class Backend(ABC):
    """A key-value store for binary objects, with keys such as `data/series/name`.

    The constructor of a backend takes a `RemoteURL`. It and the methods are called on worker
    threads, and several threads call the methods concurrently. A backend needs neither locks nor
    conditional writes on the server, and a remote that was never written to must appear empty.

    A method reports a failure by raising any exception. The caller removes credentials from the
    message, constructs a new backend for the next request, and retries failed uploads.
    """

    @abstractmethod
    def put_object(self, key: str, data: BytesLike) -> None:
        """Create or replace the object `key` atomically, so that no reader sees part of `data`."""

    @abstractmethod
    def get_object(self, key: str, max_bytes: int) -> BytesLike | None:
        """Return the object `key`, or `None` if it is missing or longer than `max_bytes`."""

    @abstractmethod
    def list_objects(self, prefix: str) -> Listing:
        """Return the size of each object under `prefix/`, at any depth, by the rest of its key.

        If the service has evicted an object for which `keys.is_listed_after_eviction` is true, that
        object must be listed with size 0, or `is_eviction_possible` must be true for its epoch.
        """

    @abstractmethod
    def delete_object(self, key: str) -> None:
        """Delete the object `key`, if it exists."""

    def is_eviction_possible(self, key: str) -> bool:
        """Return whether eviction may be why listings omit the object `key`, which was written."""
        return False
