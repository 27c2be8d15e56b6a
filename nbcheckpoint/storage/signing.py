"""The per-user secrets that distinguish the user's own checkpoints from untrusted ones."""

import hmac
import secrets
import time
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path

from jupyter_core.paths import jupyter_data_dir

from nbcheckpoint._cpython import get_environment_snapshot
from nbcheckpoint.settings import get_string_setting
from nbcheckpoint.storage.filesystem import list_directory, write_atomic


@dataclass(frozen=True)
class Signer:
    """An HMAC-SHA256 key."""

    secret: bytes = field(repr=False)

    @cached_property
    def key_id(self) -> str:
        """The public identifier of the key: 16 hexadecimal digits."""
        return self.sign(b"nbcheckpoint key id")[:16]

    def sign(self, data: bytes) -> str:
        """Return the hexadecimal signature of `data`."""
        return hmac.digest(self.secret, data, "sha256").hex()


def get_user_data_directory() -> Path:
    """Return this package's directory in the user's Jupyter data directory. It may not exist."""
    return _locate_data_directory(frozendict(get_environment_snapshot()))


@lru_cache(maxsize=1)  # Jupyter resolves the home directory, which a save would do up to ten times.
def _locate_data_directory(_environment: Hashable) -> Path:
    return Path(jupyter_data_dir(), "nbcheckpoint")


def load_signers() -> list[Signer]:
    """Return the trusted keys: `NBCHECKPOINT_SECRET`, then the user's. The first one signs."""
    keys = [get_string_setting("SECRET").encode(errors="surrogateescape")]
    directory = get_user_data_directory()
    for name in sorted(list_directory(directory)):
        if name.endswith(".secret"):
            # Other errors propagate, or an I/O error would make the user's checkpoints untrusted.
            with suppress(FileNotFoundError, PermissionError, IsADirectoryError):
                keys.append((directory / name).read_bytes())
    return [Signer(key) for key in keys if key]


def ensure_signer() -> Signer:
    """Return the key that signs new checkpoints, and create one if the user has none."""
    if signers := load_signers():
        return signers[0]
    # Two processes may race here. Each writes its own file, and both keys are trusted afterwards.
    directory = get_user_data_directory()
    directory.parent.mkdir(parents=True, exist_ok=True)
    directory.mkdir(mode=0o700, exist_ok=True)
    path = directory / f"{time.time_ns()}-{secrets.token_hex(4)}.secret"
    write_atomic(path, secrets.token_hex(32).encode(), durable=True)
    path.chmod(0o600)
    return load_signers()[0]
