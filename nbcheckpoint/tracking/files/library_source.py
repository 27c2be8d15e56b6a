"""Tracks the library functions that access files or variables without raising an audit event.

Each table maps a module to the attribute paths of its functions.
"""

import os
import re
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from nbcheckpoint.tracking.files.audit_source import record_file_access
from nbcheckpoint.tracking.files.events import FileOperation
from nbcheckpoint.tracking.files.tracker import FileTracker, iter_path_strings
from nbcheckpoint.tracking.hooks import Hook, HookedCall
from nbcheckpoint.tracking.inputs import InputKey, InputKind

_POLARS_FORMATS = ("csv", "parquet", "ipc", "ndjson", "json", "avro", "delta", "excel", "lines")
_CV2_IMAGE_VARIANTS = ("", "multi", "animation", "WithMetadata")
_TOKENIZER_PREFIXES = ("BertWordPiece", "ByteLevelBPE", "CharBPE", "SentencePieceBPE")
_DUCKDB_SQL_FUNCTIONS = ("sql", "query", "execute", "executemany", "from_query", "table")
_DUCKDB_READERS = ("read_csv", "read_parquet", "read_json", "from_parquet", "from_csv_auto")

# The file of a reader, writer or updater is its first argument that is a path or a list of paths.
# A reader or updater writes the file if the next argument is a write mode.
READERS = {
    "linecache": ["getline"],  # `get_call_origin` excludes the reads inside this module.
    "polars": [f"{action}_{variant}" for action in ("read", "scan") for variant in _POLARS_FORMATS]
    + ["read_ipc_stream", "read_ipc_schema", "read_csv_batched", "read_ods", "scan_lance"]
    + ["read_parquet_schema", "read_parquet_metadata"],
    "pandas": ["read_parquet", "read_feather", "read_orc", "read_hdf"],
    "pyarrow": ["input_stream"],
    "pyarrow.parquet": [f"read_{variant}" for variant in ("table", "pandas", "schema", "metadata")]
    + ["ParquetFile.__init__", "ParquetDataset.__init__"],
    "pyarrow.csv": ["read_csv", "open_csv"],
    "pyarrow.json": ["read_json", "open_json"],
    "pyarrow.feather": ["read_table", "read_feather"],
    "pyarrow.orc": ["read_table", "ORCFile.__init__"],
    "pyarrow.ipc": ["open_file", "open_stream"],
    "pyarrow.dataset": ["dataset", "parquet_dataset"],
    "duckdb": [*_DUCKDB_READERS, *(f"DuckDBPyConnection.{name}" for name in _DUCKDB_READERS)],
    "cv2": [f"imread{variant}" for variant in _CV2_IMAGE_VARIANTS]
    + ["imcount", "readOpticalFlow", "VideoCapture", "VideoCapture.open", "CascadeClassifier"]
    + [f"dnn.readNet{variant}" for variant in ("", "FromONNX", "FromTFLite")],
    "torch": ["from_file", "UntypedStorage.from_file", "_C.PyTorchFileReader.__init__"],
    "torchvision.io": ["read_file"],
    "torchvision.io.image": ["read_file"],
    "torchaudio": ["load"],
    "torchcodec.decoders": ["VideoDecoder.__init__", "AudioDecoder.__init__"],
    "tensorflow": ["io.read_file", "io.gfile.GFile.__init__", "data.Dataset.list_files"]
    + [f"data.{variant}Dataset.__init__" for variant in ("TFRecord", "TextLine")],
    "decord": ["VideoReader.__init__", "AudioReader.__init__"],
    "SimpleITK": ["ReadImage"],
    "safetensors": ["safe_open"],
    "safetensors.numpy": ["safe_open"],
    "safetensors.torch": ["safe_open"],
    "xarray": [
        f"open_{variant}" for variant in ("dataset", "dataarray", "mfdataset", "datatree", "groups")
    ],
    "soundfile": ["SoundFile.__init__"],
    "av": ["open"],
    "onnxruntime": ["InferenceSession.__init__"],
    "lightgbm": ["Booster.__init__"],
    "xgboost": ["Booster.load_model"],
    "catboost": ["CatBoost.load_model"],
    "faiss": ["read_index", "read_index_binary"],
    "hnswlib": ["Index.load_index"],
    "pyogrio": ["read_dataframe", "read_arrow", "read_info", "list_layers", "raw.read"],
    "python_calamine": ["load_workbook", "CalamineWorkbook.from_path"],
    "rdkit.Chem": [f"MolFrom{variant}File" for variant in ("Mol", "Mol2", "PDB", "XYZ")]
    + ["SDMolSupplier.__init__", "SmilesMolSupplier.__init__"],
    "pymupdf": ["Document.__init__"],
    "lxml.etree": ["parse"],
    "tokenizers": ["Tokenizer.from_file", "Tokenizer.train"],
    "sentencepiece": ["SentencePieceProcessor.LoadFromFile"],
}
WRITERS = {
    "polars": [f"DataFrame.write_{variant}" for variant in _POLARS_FORMATS]
    + [f"LazyFrame.sink_{variant}" for variant in _POLARS_FORMATS],
    "pandas": ["DataFrame.to_parquet", "DataFrame.to_orc", "DataFrame.to_hdf"],
    "pyarrow": ["output_stream"],
    "pyarrow.parquet": ["write_table", "write_to_dataset", "ParquetWriter.__init__"],
    "pyarrow.orc": ["ORCWriter.__init__"],
    "pyarrow.csv": ["write_csv"],
    "pyarrow.feather": ["write_feather"],
    "pyarrow.ipc": ["new_file", "new_stream"],
    "pyarrow.dataset": ["write_dataset"],
    "duckdb": [
        f"DuckDBPyRelation.{action}_{variant}"
        for action in ("to", "write")
        for variant in ("csv", "parquet")
    ],
    "cv2": [f"imwrite{variant}" for variant in _CV2_IMAGE_VARIANTS]
    + ["writeOpticalFlow", "VideoWriter", "VideoWriter.open"],
    "safetensors.numpy": ["serialize_file"],
    "safetensors.torch": ["serialize_file"],
    "torch": ["_C.PyTorchFileWriter.__init__", "_C.ScriptModule.save"],
    "torchvision.io": ["write_file"],
    "torchvision.io.image": ["write_file"],
    "torchaudio": ["save"],
    "tensorflow": ["io.write_file", "io.TFRecordWriter.__init__"],
    "scipy.io": ["mmwrite"],
    "SimpleITK": ["WriteImage"],
    "xarray": ["Dataset.to_netcdf", "DataArray.to_netcdf"],
    "lightgbm": ["Booster.save_model", "Dataset.save_binary"],
    "xgboost": ["Booster.save_model", "DMatrix.save_binary"],
    "catboost": ["CatBoost.save_model"],
    "faiss": ["write_index", "write_index_binary"],
    "hnswlib": ["Index.save_index"],
    "pyogrio": ["write_dataframe", "write_arrow", "raw.write"],
    "pyreadstat": [f"write_{variant}" for variant in ("sav", "dta", "xport", "por")],
    "rdkit.Chem": ["MolToMolFile", "MolToPDBFile", "SDWriter.__init__"],
    "pymupdf": ["Document.save"],
    "tokenizers": ["Tokenizer.save"],
}
# The `data` argument of these is data or a path. Their other strings are not paths.
DATASET_CONSTRUCTORS = {"lightgbm": ["Dataset.__init__"], "xgboost": ["DMatrix.__init__"]}
# These may modify a file that they have read.
UPDATERS = {
    "cv2": ["FileStorage"],
    "fiona": ["open"],
    "osgeo.gdal": ["Open", "OpenEx"],
    "osgeo.ogr": ["Open"],
    "h5py": ["File.__init__"],
    "pyarrow": ["memory_map", "OSFile"],
    "duckdb": ["connect"],
    "rasterio": ["open"],
    "netCDF4": ["Dataset"],
}
# These take SQL, in which a table may be a variable, and a quoted string may be a path.
SQL_FUNCTIONS = {
    "duckdb": [
        *_DUCKDB_SQL_FUNCTIONS,
        *(f"DuckDBPyConnection.{name}" for name in _DUCKDB_SQL_FUNCTIONS),
    ],
    "polars": ["sql", "SQLContext.execute"],
}
# These may read any file that an argument names, or pass it to a process or a lazy dataset.
INDIRECT_READERS = {
    "PIL.ImageFont": ["FreeTypeFont.__init__"],
    "cv2": [f"dnn.readNetFrom{variant}" for variant in ("Caffe", "Darknet", "Tensorflow")],
    "tokenizers": [f"{variant}Tokenizer.__init__" for variant in _TOKENIZER_PREFIXES]
    + [
        f"models.{variant}.{action}_file"
        for variant in ("BPE", "WordPiece", "WordLevel")
        for action in ("from", "read")
    ],
    "tensorflow": ["data.Dataset.from_tensor_slices"],
    "concurrent.futures.process": ["ProcessPoolExecutor.submit"],
    "multiprocessing.reduction": ["ForkingPickler.dumps"],
    "multiprocessing.process": ["BaseProcess.__init__"],
    "joblib.parallel": ["BatchedCalls.__init__"],
}


_DUCKDB_CONNECTION_KEY = InputKey(InputKind.DATABASE, "DuckDB's default connection")
_WRITE_MODES = ("w", "wb", "x", "w-")
# A dataset of these formats consists of several files, which differ in their suffixes.
_SIDECAR_SUFFIXES = {
    ".shp": (".dbf", ".shx", ".prj", ".cpg"),
    ".mhd": (".raw", ".zraw"),
    ".onnx": (".onnx.data", ".onnx_data"),
}
_SQL_TABLE_PATTERN = r'(?i)(?:^|\bfrom|\bjoin|\btable|,)[\s"(]*(\w+)'
# The groups are a preceding TO, a string in single quotes, and a file name in double quotes.
_SQL_STRING_PATTERN = r"""(?i)(\bto\s*)?(?:'([^']+)'|"([^"]+\.\w+)")"""
_PATH_LIKE_PATTERN = r"\.\w+$|/|^\w:\\"
_NON_FILE_PATTERN = r"\w+://|:\w+:"  # a URL, or a name such as `:memory:`


class _PathArgument(NamedTuple):
    paths: list[str]
    mode: str


class LibraryFileSource:
    """The source of events for the files and variables that native libraries access."""

    def __init__(
        self,
        tracker: FileTracker,
        record_variable_read: Callable[[str], None],
        record_input: Callable[[InputKey], None],
    ) -> None:
        """Report files to `tracker`, notebook variables by name, and other inputs by key."""
        self._tracker = tracker
        self._record_variable_read = record_variable_read
        self._record_input = record_input

    def create_hooks(self) -> list[Hook]:
        """Return a hook for each of the known library functions."""
        observers: list[tuple[dict[str, list[str]], Callable[[HookedCall], None]]] = [
            (READERS, partial(self._handle_open, FileOperation.READ_TREE)),
            (UPDATERS, partial(self._handle_open, FileOperation.UPDATE)),
            (WRITERS, self._handle_write),
            (DATASET_CONSTRUCTORS, self._handle_dataset),
            (INDIRECT_READERS, self._record_named_files),
            (SQL_FUNCTIONS, self._handle_sql),
        ]
        return [
            *(
                Hook(module, name, observer, inspects_caller=table is SQL_FUNCTIONS)
                for table, observer in observers
                for module, names in table.items()
                for name in names
            ),
            Hook("pandas.core.computation.scope", "Scope.resolve", self._handle_pandas_name),
            Hook("numexpr", "evaluate", self._handle_numexpr, inspects_caller=True),
        ]

    def _handle_open(self, default_operation: FileOperation, call: HookedCall) -> None:
        paths, mode = _find_path_argument(call)
        operation = FileOperation.WRITE if mode in _WRITE_MODES else default_operation
        for path in _add_sidecar_paths(paths):
            record_file_access(self._tracker, path, operation, call.caller)

    def _handle_write(self, call: HookedCall) -> None:
        for path in _add_sidecar_paths(_find_path_argument(call).paths):
            record_file_access(self._tracker, path, FileOperation.WRITE_TREE, call.caller)

    def _handle_dataset(self, call: HookedCall) -> None:
        positional_data = call.arguments[1] if len(call.arguments) > 1 else None
        for source in iter_path_strings(call.keywords.get("data", positional_data), max_depth=0):
            path = source.partition("?format=")[0]
            record_file_access(self._tracker, path, FileOperation.READ_TREE, call.caller)

    def _handle_sql(self, call: HookedCall) -> None:
        receiver = call.keywords.get("connection") or next(iter(call.arguments), "")
        if "duckdb" in sys.modules and type(receiver) is str:  # No connection precedes the query.
            self._record_input(_DUCKDB_CONNECTION_KEY)
        for query in _find_path_argument(call).paths:
            for table_name in re.findall(_SQL_TABLE_PATTERN, query):
                self._record_variable_read(table_name)
            for to_keyword, single_quoted, double_quoted in re.findall(_SQL_STRING_PATTERN, query):
                path = single_quoted or double_quoted
                if re.search(_PATH_LIKE_PATTERN, path):
                    operation = FileOperation.WRITE if to_keyword else FileOperation.READ_TREE
                    record_file_access(self._tracker, path, operation, call.caller)
        self._record_named_files(call)

    def _record_named_files(self, call: HookedCall) -> None:
        self._tracker.record_named_files((call.arguments, call.keywords))

    def _handle_pandas_name(self, call: HookedCall) -> None:
        """Record a name in `DataFrame.query` or `eval`, unless it denotes a column."""
        scope, name = call.arguments[:2]
        if call.keywords.get("is_local", call.arguments[-1] is True) or not scope.has_resolvers:
            self._record_variable_read(name)

    def _handle_numexpr(self, call: HookedCall) -> None:
        expression = str(call.arguments[0]) if call.arguments else ""
        for name in re.findall(r"\w+", expression):
            self._record_variable_read(name)


def _find_path_argument(call: HookedCall) -> _PathArgument:
    """Return the local paths in the first argument that has any, and the mode that follows it."""
    keywords = dict(call.keywords)
    mode = keywords.pop("mode", None)
    arguments = iter((*call.arguments, *keywords.values()))
    paths: list[str] = []
    for argument in arguments:
        if type(argument) is not dict and (paths := list(iter_path_strings(argument, max_depth=1))):
            break
    mode = mode or next(arguments, "")
    local_paths = [
        os.path.expanduser(path) for path in paths if not re.match(_NON_FILE_PATTERN, path)
    ]
    return _PathArgument(local_paths, mode if type(mode) is str else "")


def _add_sidecar_paths(paths: list[str]) -> list[str]:
    """Return `paths`, followed by the other files that belong to the same datasets."""
    return paths + [
        stem + sidecar_suffix
        for stem, suffix in map(os.path.splitext, paths)
        for sidecar_suffix in _SIDECAR_SUFFIXES.get(suffix, ())
    ]
