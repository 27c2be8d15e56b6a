"""Adapters for pyarrow, whose fingerprints are independent of chunking and slicing."""

from typing import Any

import pyarrow as pa

from nbcheckpoint.serialization.adapter import (
    Adapter,
    DependencyKind,
    DependencyRef,
    DescribedValueAdapter,
    HashingFile,
    ObjectDescription,
    ValueAdapter,
)

_ROWS_PER_BATCH = 1 << 16


def _hash_table(data: Any) -> bytes:
    """Return the digest of the array, record batch or table `data`."""
    if isinstance(data, pa.Array | pa.ChunkedArray):
        data = pa.table({"": data})
    elif isinstance(data, pa.RecordBatch):
        data = pa.Table.from_batches([data])
    sink = HashingFile()
    sink.write(b"%d" % data.num_rows)  # A table without columns may still have rows.
    with pa.ipc.new_stream(sink, data.schema) as writer:
        # A table without rows may still have categories, so at least one batch is written.
        for start in range(0, data.num_rows or 1, _ROWS_PER_BATCH):
            # An uncopied slice would be padded with the bytes of adjacent rows.
            copies = [
                pa.concat_arrays(column.chunks or [pa.nulls(0, column.type)])
                for column in data.slice(start, _ROWS_PER_BATCH).columns
            ]
            writer.write_batch(pa.RecordBatch.from_arrays(copies, schema=data.schema))
    return sink.digest()


class DatasetAdapter(ValueAdapter):
    """An adapter that describes a `FileSystemDataset` by its files, schema and scan options."""

    def describe_object(self, obj: Any) -> ObjectDescription:
        files = [DependencyRef(DependencyKind.FILE, path) for path in obj.files]
        return ObjectDescription((files, str(obj.schema), obj.files, str(obj._scan_options)))


_DATA_TYPES = ("Array", "ChunkedArray", "_Tabular")

ADAPTERS: dict[str, Adapter] = {
    **{f"pyarrow.{name}": DescribedValueAdapter(_hash_table) for name in _DATA_TYPES},
    **{f"pyarrow.{name}": ValueAdapter() for name in ("DataType", "Field", "Schema", "Scalar")},
    "pyarrow.FileSystemDataset": DatasetAdapter(),
}
