"""Index files: caches of what was read from many manifests. Any of them may be deleted.

An index is signed together with everything that determines its meaning, so one that is torn,
corrupt, foreign or from another release is treated as missing. It is stored with `marshal`, which
loads three times as fast as JSON, and is parsed only after its signature has been verified.
"""

import hashlib
import hmac
import marshal
import os
import sys
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from nbcheckpoint.storage.filesystem import make_safe_name, write_atomic
from nbcheckpoint.storage.limits import INDEX_LIMIT, read_limited
from nbcheckpoint.storage.manifest import FORMAT_VERSION
from nbcheckpoint.storage.signing import Signer, load_signers
from nbcheckpoint.storage.store import Store

INDEXES_DIRECTORY = "indexes"
_INDEX_VERSION = 1  # Increment it when the structure or the meaning of any index changes.
_SIGNATURE_LENGTH = 64


class IndexFile:
    """The index of `store` that is identified by `kind` and `name`.

    Args:
        context: Further strings that must be equal when the index is written and when it is read.
    """

    def __init__(self, store: Store, kind: str, name: str, *context: str) -> None:
        self._store = store
        self._context = (kind, name, *context)
        self.path = store.get_user_path(INDEXES_DIRECTORY, make_safe_name(kind, name))

    def read_content(self) -> dict[str, Any]:
        """Return the last content that was written, or an empty dict. It must not be modified."""
        with suppress(OSError):
            stat_result = os.stat(self.path)
            if signers := load_signers():
                header = self._make_header(signers)
                version = stat_result.st_ino, stat_result.st_size, stat_result.st_ctime_ns
                return _load_content(self.path, signers[0], header, *version)
        return {}

    def write_content(self, content: dict[str, Any]) -> None:
        """Store `content`, which has only built-in types, if the store and a key allow it."""
        with suppress(OSError):
            if signers := load_signers():
                body = marshal.dumps(content, allow_code=False)
                signature = _sign_body(signers[0], self._make_header(signers), body)
                self._store.ensure_user_directory(INDEXES_DIRECTORY)
                write_atomic(self.path, signature + body)

    def _make_header(self, signers: list[Signer]) -> bytes:
        key_ids = [signer.key_id for signer in signers]
        fields = ["index", _INDEX_VERSION, FORMAT_VERSION, sys.version_info[:2], key_ids]
        return ascii([*fields, *self._context]).encode()


def _sign_body(signer: Signer, header: bytes, body: bytes | memoryview) -> bytes:
    return signer.sign(header + hashlib.sha256(body).digest()).encode()


@lru_cache(maxsize=4)
def _load_content(path: Path, signer: Signer, header: bytes, *file_version: int) -> dict[str, Any]:
    data = memoryview(read_limited(path, INDEX_LIMIT))
    body = data[_SIGNATURE_LENGTH:]
    if not hmac.compare_digest(_sign_body(signer, header, body), data[:_SIGNATURE_LENGTH]):
        return {}
    content: dict[str, Any] = marshal.loads(body, allow_code=False)
    return content
