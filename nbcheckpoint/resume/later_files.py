"""Finds the files that an interrupted run wrote after its snapshot, and that are not rolled back.

Native code and subprocesses write without an entry in the write log. A new file is kept in any
case, since it may be the output of a cached call.
"""

import os
from collections.abc import Collection, Iterator
from contextlib import suppress

from nbcheckpoint.tracking.files.digests import DIRECTORY_DIGEST, FileDigests
from nbcheckpoint.tracking.inputs import InputKey, InputKind, Inputs, select_names

_CLOCK_TICK_SECONDS = 0.02  # The time of a file may be this much earlier than its write.


def list_unlogged_changes(
    digests: FileDigests, inputs: Inputs, logged_paths: Collection[str]
) -> list[str]:
    """Return the outputs among a snapshot's `inputs` that have changed, except `logged_paths`."""
    excluded_paths = {os.path.normpath(digests.get_absolute_path(path)) for path in logged_paths}
    return [
        path
        for (kind, path), digest in inputs.items()
        if kind is InputKind.WRITTEN_FILE and digest
        if os.path.normpath(digests.get_absolute_path(path)) not in excluded_paths
        if digests.compute_file_digest(path) != digest
    ]


class NewFiles:
    """The files that a run created after a snapshot, which the resumed run should write again.

    A file with a random or timestamped name is not written again, and so duplicates some output.

    Args:
        inputs: Those of the snapshot.
        logged_paths: The paths that the write log shows to be new.
        start_time, end_time: The Unix times of the snapshot, and of the end of its run.
    """

    def __init__(
        self,
        digests: FileDigests,
        inputs: Inputs,
        logged_paths: Collection[str],
        start_time: float,
        end_time: float,
    ) -> None:
        self._digests = digests
        self._logged_paths = set(logged_paths)
        self._modification_times: dict[str, float] = {}
        for path in {*logged_paths, *self._iter_similar_paths(inputs)}:
            modified_at = self._read_modification_time(path)
            if start_time - _CLOCK_TICK_SECONDS <= modified_at <= end_time:
                self._modification_times[path] = modified_at

    def list_leftovers(self, final_inputs: Inputs) -> list[str]:
        """Return the new files that the resumed run, with `final_inputs`, has not used again."""

        def is_used(path: str) -> bool:
            kinds = [InputKind.FILE, InputKind.FILE_PRESENCE]
            if path in self._logged_paths:  # Otherwise it may only be inside a written tree.
                kinds.append(InputKind.WRITTEN_FILE)
            return any(InputKey(kind, path) in final_inputs for kind in kinds)

        return sorted(
            path
            for path, modified_at in self._modification_times.items()
            if self._read_modification_time(path) == modified_at and not is_used(path)
        )

    def _iter_similar_paths(self, inputs: Inputs) -> Iterator[str]:
        """Yield the other files that have the directory and suffix of an output in `inputs`."""
        outputs = set(select_names(InputKind.WRITTEN_FILE, inputs))
        suffixes = {os.path.splitext(path)[1] for path in outputs} - {""}
        directories = {
            path
            for path in outputs
            if inputs[InputKey(InputKind.WRITTEN_FILE, path)] == DIRECTORY_DIGEST
        }
        for directory in directories.union(os.path.dirname(path) for path in outputs):
            if directory and os.path.dirname(directory) in directories:
                continue  # The tree of its parent includes it.
            is_recursive = directory in directories
            for name, _ in self._digests.iter_status_entries(directory, is_recursive=is_recursive):
                path = os.path.join(directory, name)
                if path not in outputs and os.path.splitext(name)[1] in suffixes:
                    yield path

    def _read_modification_time(self, path: str) -> float:
        """Return the modification time of the regular file `path`, or 0 if there is none."""
        absolute_path = self._digests.get_absolute_path(path)
        with suppress(OSError):
            return os.path.getmtime(absolute_path) if os.path.isfile(absolute_path) else 0
        return 0
