"""Copies each file that a run has read and is about to rewrite, and restores it on a resume.

A file is copied at its first rewrite after a snapshot. The run also logs the stat signature that
each of its own writes leaves, so that a file that another process has changed is never restored.
"""

import hmac
import json
import os
import stat
import threading
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import xxhash

from nbcheckpoint.errors import DamagedError
from nbcheckpoint.resume.memory_maps import contains_secret
from nbcheckpoint.resume.state import ResumeState
from nbcheckpoint.serialization.secret_inference import infer_text_secrets
from nbcheckpoint.storage.checkpoint import Checkpoint
from nbcheckpoint.storage.filesystem import list_directory
from nbcheckpoint.storage.run_state import RunFiles, RunFileSuffix
from nbcheckpoint.storage.signing import Signer, ensure_signer, load_signers
from nbcheckpoint.tracking.files.digests import MISSING_DIGEST
from nbcheckpoint.tracking.files.rollback import ABSENT_SIZE, FilePrefix, PendingWrite, back_up_tail
from nbcheckpoint.tracking.resolver import InputResolver

_MAX_COPIED_BYTES = 256 << 20  # of one run; its oldest copies are deleted first
_MIN_CHARGED_BYTES = 64 << 10  # for each copy, which limits their number
_MAX_CREDENTIAL_FILE_BYTES = 1 << 20  # A larger file is searched only for known secrets.


class _Copy(NamedTuple):
    """The content of a file before the write that has `log_index` in the run's write log."""

    log_index: int
    path_digest: str

    @property
    def filename(self) -> str:
        """The name of the file that holds the copy."""
        return f"{self.log_index}-{self.path_digest}"


class RewrittenFiles:
    """The copies of the files that the run of `run_files` rewrites, moves or deletes.

    Args:
        resolver: Provides the absolute paths, the secrets and the store.
    """

    def __init__(self, run_files: RunFiles, resolver: InputResolver) -> None:
        self._run_files = run_files
        self._resolver = resolver
        self._directory = run_files.get_path(RunFileSuffix.FILE_COPIES)
        self._lock = threading.RLock()
        self._snapshot_ids: list[str] = []  # for which the copies were last pruned
        # By path, the signatures that the run's last write may have left; empty if unknown.
        self._signatures: dict[str, list[str]] = dict(
            run_files.read_log(RunFileSuffix.SIGNATURE_LOG)
        )
        self._charged_bytes: dict[_Copy, int] = {}  # oldest first
        names = (name.partition("-") for name in list_directory(self._directory))
        for copy in sorted(
            _Copy(int(index), rest) for index, _, rest in names if index.isdecimal()
        ):
            self._charge_copy(copy)

    def is_copied(self, path: str) -> bool:
        """Return whether the run has made a copy of `path`, so that its writes are followed."""
        return path in self._signatures

    def record_write(
        self, write: PendingWrite, list_snapshots: Callable[[], list[Checkpoint]]
    ) -> None:
        """Record `write`, and copy its file if necessary. Without a copy, a resume warns."""
        path = write.path
        if write.log_index is None and not self.is_copied(path):
            return
        with self._lock, suppress(OSError, DamagedError):
            signature = self._read_signature(path)
            if not self._is_own_signature(path, signature):
                self._delete_copies_of(path)
            renamed = [signature, self._read_signature(write.source)] if write.source else []
            self._log_signatures(path, renamed)
            if write.log_index is not None:
                self._prune_copies(list_snapshots())
                self._copy_file(path, write.log_index)

    def record_close(self, path: str) -> None:
        """Record that the run has finished writing to `path`."""
        with self._lock, suppress(OSError):
            self._log_signatures(path, [self._read_signature(path)])

    def restore_files(
        self, state: ResumeState, excluded_paths: Collection[str], rollback: ExitStack
    ) -> set[str]:
        """Give the files that were rewritten after `state` their content at it; return their paths.

        Args:
            excluded_paths: The files to leave as they are.
            rollback: Receives the actions that undo this.
        """
        writes = state.index_later_writes(self._run_files)
        prefixes = {
            entry.path: FilePrefix(entry.size_before, "") for entry in reversed(writes.values())
        }
        prefixes |= state.file_prefixes
        log_indexes = {
            entry.path: index for index, entry in reversed(writes.items()) if not entry.is_append
        }
        byte_counts = state.count_later_bytes(self._run_files)
        end_time = self._run_files.read_state().last_alive_at
        new_paths = {
            os.path.basename(path): path
            for path, prefix in prefixes.items()
            if prefix.size == ABSENT_SIZE
        }
        restored_paths = set()
        for path in log_indexes.keys() & self._signatures.keys() - set(excluded_paths):
            size, digest = prefixes[path]
            with suppress(OSError):
                content, mode = self._read_copy(path, log_indexes[path])
                # The rest of the copy was appended after the snapshot, and before the rewrite.
                if not 0 <= size <= len(content) <= size + byte_counts.get(path, len(content)):
                    continue
                if digest and xxhash.xxh3_128_hexdigest(content[:size]) != digest:
                    continue
                if not self._is_last_written_by_run(path, end_time):
                    self._delete_copies_of(path)
                    continue
                if new_path := new_paths.get(os.path.basename(path)):
                    self._undo_move(path, new_path, content, rollback)
                self._restore_file(path, content[:size], mode, rollback)
                restored_paths.add(path)
        return restored_paths

    def _undo_move(self, path: str, new_path: str, content: bytes, rollback: ExitStack) -> None:
        """Move `new_path` to the missing `path` if it has `content`, so that it can move again."""
        source, destination = self._get_path(path), self._get_path(new_path)
        with suppress(OSError):
            is_moved = not source.exists() and destination.stat().st_size == len(content)
            if is_moved and destination.read_bytes() == content:
                destination.move(source)
                rollback.callback(self.record_close, path)
                rollback.callback(source.move, destination)
                self.record_close(path)

    def _is_last_written_by_run(self, path: str, end_time: float) -> bool:
        signature = self._read_signature(path)
        if self._signatures[path] or signature == MISSING_DIGEST:
            return self._is_own_signature(path, signature)
        status = self._get_path(path).stat()
        # `mv` and `cp -p` keep the modification time of an older file.
        return max(status.st_mtime, status.st_ctime) <= end_time

    def _is_own_signature(self, path: str, signature: str) -> bool:
        return signature in (self._signatures.get(path) or [signature])

    def _restore_file(self, path: str, content: bytes, mode: int, rollback: ExitStack) -> None:
        """Write `content` to `path`, which gets `mode` if it is missing. Keep what it replaces."""
        file_path = self._get_path(path)
        with ExitStack() as undo:
            undo.callback(self.record_close, path)
            if file_path.exists():
                if (later_content := file_path.read_bytes()) == content:
                    return
                back_up_tail(str(file_path), 0, self._resolver.store.ensure_user_directory("tails"))
                status = file_path.stat()
                undo.callback(os.utime, file_path, ns=(status.st_atime_ns, status.st_mtime_ns))
                undo.callback(_write_in_place, file_path, later_content, mode)
            else:
                undo.callback(file_path.unlink, missing_ok=True)
            _write_in_place(file_path, content, mode)
            rollback.enter_context(undo.pop_all())
        self.record_close(path)

    def _copy_file(self, path: str, log_index: int) -> None:
        file_path = self._get_path(path)
        status = file_path.stat()
        if status.st_size > _MAX_COPIED_BYTES:
            return
        content = file_path.read_bytes()
        if contains_secret(content, self._resolver.secrets) or (
            len(content) <= _MAX_CREDENTIAL_FILE_BYTES and infer_text_secrets(content)
        ):
            return
        payload = b"%d\n%b" % (status.st_ino, content)
        copy = _Copy(log_index, _compute_path_digest(path))
        signature = self._sign_copy(ensure_signer(), path, log_index, payload)
        self._directory.mkdir(exist_ok=True)
        mode = stat.S_IMODE(status.st_mode)
        _write_in_place(self._directory / copy.filename, b"%b\n%b" % (signature, payload), mode)
        self._charge_copy(copy)
        while sum(self._charged_bytes.values()) > _MAX_COPIED_BYTES + _MIN_CHARGED_BYTES:
            self._delete_copies([next(iter(self._charged_bytes))])

    def _read_copy(self, path: str, log_index: int) -> tuple[bytes, int]:
        """Return the content and the mode of `path` before the write with `log_index`.

        Raises:
            OSError: There is no copy, or it is corrupt or was not written with a key of the user's.
                Or `path` is now a link to another file, which must not get that content.
        """
        copy_path = self._directory / _Copy(log_index, _compute_path_digest(path)).filename
        status = copy_path.stat()
        if (
            stat.S_ISREG(status.st_mode)
            and status.st_size <= _MAX_COPIED_BYTES + _MIN_CHARGED_BYTES
        ):
            stored, _, payload = copy_path.read_bytes().partition(b"\n")
            for signer in load_signers():
                if hmac.compare_digest(stored, self._sign_copy(signer, path, log_index, payload)):
                    inode, _, content = payload.partition(b"\n")
                    if not _is_link_to_other_inode(self._get_path(path), int(inode)):
                        return content, status.st_mode & 0o777
        raise OSError(f"{copy_path} is not a signed copy of the file at {path}")

    def _sign_copy(self, signer: Signer, path: str, log_index: int, payload: bytes) -> bytes:
        """Return a signature of `payload` that is valid until a symbolic link in `path` changes."""
        base_directory = self._resolver.files.base_directory
        target = os.path.realpath(self._get_path(path)).removeprefix(base_directory)
        header = json.dumps(["copy", self._run_files.run_id, log_index, path, target]).encode()
        return signer.sign(header + payload).encode()

    def _prune_copies(self, snapshots: list[Checkpoint]) -> None:
        """Delete each copy that is not the first of its file after one of `snapshots`."""
        snapshot_ids = [snapshot.id for snapshot in snapshots]
        if snapshot_ids == self._snapshot_ids:
            return
        self._snapshot_ids = snapshot_ids
        obsolete = set(self._charged_bytes)
        for snapshot in snapshots:
            first_index = ResumeState.from_checkpoint(snapshot).logged_write_count
            first_copies = {
                copy.path_digest: copy
                for copy in reversed(self._charged_bytes)
                if copy.log_index >= first_index
            }
            obsolete.difference_update(first_copies.values())
        self._delete_copies(obsolete)

    def _charge_copy(self, copy: _Copy) -> None:
        with suppress(OSError):
            size = os.path.getsize(self._directory / copy.filename)
            self._charged_bytes[copy] = max(size, _MIN_CHARGED_BYTES)

    def _delete_copies_of(self, path: str) -> None:
        digest = _compute_path_digest(path)
        self._delete_copies([copy for copy in self._charged_bytes if copy.path_digest == digest])

    def _delete_copies(self, copies: Iterable[_Copy]) -> None:
        for copy in copies:
            (self._directory / copy.filename).unlink(missing_ok=True)
            del self._charged_bytes[copy]

    def _log_signatures(self, path: str, signatures: list[str]) -> None:
        if self._signatures.get(path) != signatures:
            self._run_files.append_log(RunFileSuffix.SIGNATURE_LOG, (path, signatures))
            self._signatures[path] = signatures

    def _read_signature(self, path: str) -> str:
        """Return the parts of the status of `path` that a write changes and a rename does not."""
        try:
            status = self._get_path(path).stat()
        except OSError:
            return MISSING_DIGEST
        return f"{status.st_size} {status.st_mtime_ns} {status.st_ino}"

    def _get_path(self, path: str) -> Path:
        return Path(self._resolver.files.get_absolute_path(path))


def _compute_path_digest(path: str) -> str:
    return xxhash.xxh3_64_hexdigest(os.fsencode(path))


def _is_link_to_other_inode(path: Path, inode: int) -> bool:
    """Return whether `path` is one of several hard links to a file other than `inode`."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return False
    return status.st_nlink > 1 and status.st_ino != inode


def _write_in_place(path: Path, content: bytes, mode: int) -> None:
    """Make `content` that of `path`, which keeps its inode, or is created with `mode`."""
    with open(
        path, "wb", opener=lambda name, flags: os.open(name, flags & ~os.O_TRUNC, mode)
    ) as file:
        file.write(content)
        file.truncate()
