"""Adapters for third-party types that can be handled without importing their library."""

import io
import os
import re
import sys
from typing import Any

from nbcheckpoint.errors import UnsupportedObjectError
from nbcheckpoint.serialization import reconstructors
from nbcheckpoint.serialization.adapter import (
    Adapter,
    AttributeAdapter,
    ByValue,
    CacheAttributesAdapter,
    ChangeToken,
    DependencyKind,
    DependencyRef,
    DescribedValueAdapter,
    HandleAdapter,
    ObjectDescription,
    Patch,
    RecordAdapter,
    UnkeyedAttributesAdapter,
    make_portable_path,
)
from nbcheckpoint.serialization.adapters.definitions import ClassAdapter, is_importable
from nbcheckpoint.serialization.adapters.resources import EngineAdapter
from nbcheckpoint.serialization.omitted_attributes import has_user_callback
from nbcheckpoint.serialization.reconstruction.third_party import (
    get_frame_index,
    get_pixel_identities,
)
from nbcheckpoint.serialization.reconstruction.video import get_video_state
from nbcheckpoint.serialization.scopes import is_library_module

_RANDOM_STUDY_NAME = re.compile(r"no-name-[0-9a-f-]{36}")
_ASSUMPTION_TABLES = (
    "_prop_handler",
    "default_assumptions",
    "_explicit_class_assumptions",
    "_kwargs",
)
_JIT_OPTIONS = (
    "static_argnums",
    "static_argnames",
    "donate_argnums",
    "donate_argnames",
    "keep_unused",
    "inline",
)


class TransformAdapter(Adapter):
    """An adapter for matplotlib transforms.

    Their `_parents` are keyed by memory address and only serve to invalidate caches.
    """

    def describe_object(self, obj: Any) -> ObjectDescription:
        state = obj.__getstate__()
        parents = ChangeToken(list(state["_parents"]))
        return ObjectDescription((type(obj), state | {"_parents": parents}))

    def make_patch(self, obj: Any, arguments_changed: bool) -> Patch:
        return super().make_patch(obj, arguments_changed=False)


class FigureAdapter(Adapter):
    """An adapter for matplotlib figures."""

    unkeyed_attributes = ("_number", "number", "_restore_to_pylab")

    def reduce_object(self, obj: Any) -> Any:
        if "matplotlib.pyplot" not in sys.modules:
            return NotImplemented
        return reconstructors.create_figure, (type(obj),), obj.__getstate__()


class CallbackRegistryAdapter(Adapter):
    """An adapter that keeps the callbacks that matplotlib's own pickle discards.

    They link a norm to its images, and an image to its colorbar.
    """

    unkeyed_attributes = ("_cid_gen",)
    saves_omitted_attributes = False

    def get_reduction(self, obj: Any) -> Any:
        reduction: Any = super().get_reduction(obj)
        callbacks = reduction.state["callbacks"]
        for signal, references in list(obj.callbacks.items()):
            functions = {key: reference() for key, reference in references.copy().items()}
            callbacks[signal] = {
                key: function
                for key, function in functions.items()
                if function is not None
                if key in obj._pickled_cids or not _is_backend_callback(signal, function)
            }
        return reduction

    def reduce_object(self, obj: Any) -> Any:
        return self.get_reduction(obj).to_reduce_value()


def _is_backend_callback(signal: object, function: Any) -> bool:
    """Return whether `function` handles the GUI event `signal` for a window or a toolbar."""
    is_widget_method = getattr(function, "__module__", None) == "matplotlib.widgets"
    return str(signal).endswith("_event") and not (is_widget_method or has_user_callback(function))


class XarrayAdapter(Adapter):
    """An adapter for xarray objects, which create `attrs` and `encoding` on first access."""

    def describe_object(self, obj: Any) -> ObjectDescription:
        _ = (obj.attrs, obj.encoding)
        return super().describe_object(obj)


class FileManagerAdapter(HandleAdapter):
    """An adapter that keys the file of a lazily opened xarray object by its content."""

    def describe_object(self, obj: Any) -> ObjectDescription:
        arguments = [
            make_portable_path(argument) if isinstance(argument, str) else argument
            for argument in obj._args
        ]
        paths = [path for path in arguments[:1] if isinstance(path, str | os.PathLike)]
        files = [DependencyRef(DependencyKind.FILE, os.fspath(path)) for path in paths]
        return ObjectDescription((obj._opener, arguments, obj._mode, obj._kwargs, files))

    def reduce_object(self, obj: Any) -> Any:
        return NotImplemented


class JittedFunctionAdapter(Adapter):
    """An adapter that keys and saves a result of `jax.jit` as its function and its options."""

    def describe_object(self, obj: Any) -> ObjectDescription:
        options = obj._jit_info._replace(fun_sourceinfo=None, fun_signature=None)
        return ObjectDescription(None, (obj._fun, repr(options)))

    def reduce_object(self, obj: Any) -> Any:
        if is_library_module(obj.__module__) and is_importable(obj):
            return obj.__qualname__
        info = obj._jit_info
        placements = (*info.in_shardings_leaves, *info.out_shardings_leaves)
        has_placement = any(type(leaf).__name__ != "UnspecifiedValue" for leaf in placements)
        if has_placement or info.device or info.backend or info.compiler_options_kvs:
            return NotImplemented
        options = {name: getattr(info, name) for name in _JIT_OPTIONS}
        return reconstructors.create_jitted_function, (obj._fun, options)


class ImageAdapter(Adapter):
    """An adapter for Pillow images, whose pickles hold only the current frame."""

    def describe_object(self, obj: Any) -> ObjectDescription:
        state, arguments = super().describe_object(obj)
        if type(source := _find_frame_source(obj)) is bytes:
            state = (state, source)
        if frame_index := get_frame_index(obj):
            state = (state, frame_index)
        return ObjectDescription(state, arguments)

    def make_patch(self, obj: Any, arguments_changed: bool) -> Patch:
        reduction: Any = self.get_reduction(obj)
        omitted = self.find_omitted_attributes(obj, reduction)
        return (
            reconstructors.fill_image,
            obj,
            (get_frame_index(obj), reduction.state, omitted),
        )

    def reduce_object(self, obj: Any) -> Any:
        if (source := _find_frame_source(obj)) is None:
            return NotImplemented
        _, _, state = self.make_patch(obj, arguments_changed=False)
        setter = reconstructors.set_image_state
        return reconstructors.open_image, (type(obj), source), state, None, None, setter


def _find_frame_source(image: Any) -> bytes | str | None:
    """Return the content or the path of the open file from which `image` may read other frames."""
    # Reading `is_animated` of a GIF would discard what was drawn on it.
    if image.format == "GIF" or vars(image).get("is_animated"):
        file = vars(image).get("_fp")
        if type(file) is io.BytesIO and not file.closed:
            return file.getvalue()
        if type(file) is io.BufferedReader and not file.closed and image.filename:
            return os.fsdecode(image.filename)
    return None


class VideoCaptureAdapter(Adapter):
    """An adapter that keys and saves a `cv2.VideoCapture` as its file and its position."""

    saves_omitted_attributes = False

    def describe_object(self, obj: Any) -> ObjectDescription:
        state = self._get_state(obj)
        dependencies = [DependencyRef(DependencyKind.FILE, path) for path in state[:1]]
        return ObjectDescription((repr(state), dependencies))

    def reduce_object(self, obj: Any) -> Any:
        state_fields = self._get_state(obj), None, None, reconstructors.set_video_state
        return reconstructors.create_video_capture, (), *state_fields

    def make_patch(self, obj: Any, arguments_changed: bool) -> Patch:
        return reconstructors.set_video_state, obj, (self._get_state(obj),)

    def _get_state(self, capture: Any) -> tuple[Any, ...]:
        if type(capture).__module__ != "cv2":
            raise UnsupportedObjectError("a subclass of VideoCapture cannot be saved")
        state = get_video_state(capture)
        return (make_portable_path(state.path), *state[1:]) if state else ()


class GradScalerAdapter(AttributeAdapter):
    """An adapter that keeps the scale that `step` needs, which torch's own pickle discards."""

    def get_attributes(self, obj: Any) -> dict[str, Any]:
        if getattr(obj, "_per_optimizer_states", None):  # Its keys are the optimizers' addresses.
            raise UnsupportedObjectError("a GradScaler cannot be saved until its `update`")
        return super().get_attributes(obj)


class SoupAdapter(AttributeAdapter):
    """An adapter that saves the elements of a document, which pickle would parse again."""

    def get_attributes(self, obj: Any) -> dict[str, Any]:
        attributes = super().get_attributes(obj)
        if obj.builder is not None and not obj.builder.picklable:  # It holds a native parser.
            attributes["builder"] = type(obj.builder)()
        return attributes


class StudyPartAdapter(Adapter):
    """An adapter for the parts of an Optuna study, which may have a random name.

    Such a name is not part of the key, and a patch leaves it as it is.

    Args:
        name_attribute: The attribute that holds the name, or a dict that is keyed by it.
    """

    def __init__(self, name_attribute: str) -> None:
        self._name_attribute = name_attribute

    def describe_object(self, obj: Any) -> ObjectDescription:
        if not self._has_random_name(obj):
            return super().describe_object(obj)
        return ObjectDescription(self._get_state(obj), type(obj))

    def make_patch(self, obj: Any, arguments_changed: bool) -> Patch:
        if not self._has_random_name(obj):
            return super().make_patch(obj, arguments_changed)
        return reconstructors.update_attributes, obj, (self._get_state(obj),)

    def _has_random_name(self, obj: Any) -> bool:
        value = getattr(obj, self._name_attribute)
        names = [value] if type(value) is str else list(value)
        return len(names) == 1 and _RANDOM_STUDY_NAME.fullmatch(names[0]) is not None

    def _get_state(self, obj: Any) -> dict[str, Any]:
        state = obj.__getstate__()
        return {name: state[name] for name in sorted(state) if name != self._name_attribute}


class StudyDatabaseAdapter(Adapter):
    """An adapter for Optuna's `RDBStorage`, whose pickle has only the URL of its database.

    It is unsupported if its engine is, because a new engine would not have the same data.
    """

    def describe_object(self, obj: Any) -> ObjectDescription:
        EngineAdapter().describe_object(obj.engine)
        return super().describe_object(obj)

    def reduce_object(self, obj: Any) -> Any:
        EngineAdapter().describe_object(obj.engine)
        return super().reduce_object(obj)


class SymbolicFunctionAdapter(ClassAdapter):
    """An adapter for SymPy's function classes, whose tables are filled in the order of a set."""

    def describe_object(self, obj: type) -> ObjectDescription:
        state, arguments = super().describe_object(obj)
        if type(state) is dict:
            for name in state.keys() & _ASSUMPTION_TABLES:
                state[name] = sorted(state[name].items())
        return ObjectDescription(state, arguments)


class DicomAdapter(Adapter):
    """An adapter for pydicom's data sets, which validate their decoded pixels by results of `id`.

    Those results are keyed and saved only as whether they are current.
    """

    def get_reduction(self, obj: Any) -> Any:
        reduction: Any = super().get_reduction(obj)
        if type(reduction.state) is not dict or not vars(obj).get("_pixel_id"):
            return reduction
        is_current = obj._pixel_id == get_pixel_identities(obj)
        state = reduction.state | {"_pixel_id": is_current}
        return reduction._replace(state=state, state_setter=reconstructors.fill_dicom_dataset)

    def reduce_object(self, obj: Any) -> Any:
        return self.get_reduction(obj).to_reduce_value()


# The parts of a fitted formula. patsy refuses to pickle them, although they are plain attributes.
_FORMULA_TYPES = (
    *("DesignInfo", "FactorInfo", "SubtermInfo", "Term", "ModelDesc", "EvalFactor", "Origin"),
    *("EvalEnvironment", "VarLookupDict", "ContrastMatrix", "LookupFactor", "_CategoricalBox"),
    *("Center", "Standardize", "BS", "CubicRegressionSpline", "CR", "CC", "TE"),
    *("Treatment", "Poly", "Sum", "Helmert", "Diff", "NAAction", "LinearConstraint"),
)


ADAPTERS: dict[str, Adapter] = {
    # A library that keeps the handler of SIGINT, as Lightning does, refers to the running cell.
    "nbcheckpoint.Execution": HandleAdapter(),
    "matplotlib.Figure": FigureAdapter(),
    "matplotlib.TransformNode": TransformAdapter(),
    "matplotlib.CallbackRegistry": CallbackRegistryAdapter(),
    # This hash differs between processes.
    "transformers.GenerationConfig": UnkeyedAttributesAdapter("_original_object_hash"),
    "cv2.VideoCapture": VideoCaptureAdapter(),
    "torch.GradScaler": GradScalerAdapter(),
    # This attribute is the process-wide cache of file systems.
    "datasets.IterableDataset": UnkeyedAttributesAdapter("_IterableDataset__hffs_cache"),
    "PIL.Image": ImageAdapter(),
    "xarray.Dataset": XarrayAdapter(),
    "xarray.Variable": XarrayAdapter(),
    "xarray.CachingFileManager": FileManagerAdapter(),
    # Each has a random token.
    "xarray.SerializableLock": HandleAdapter(reducer=lambda _: NotImplemented),
    "xarray.CombinedLock": HandleAdapter(reducer=lambda _: NotImplemented),
    "jaxlib.PjitFunction": JittedFunctionAdapter(),
    # Unpickling discards this attribute.
    "sklearn.Bunch": UnkeyedAttributesAdapter("_deprecated_key_to_warnings"),
    "sklearn._VectorizerMixin": CacheAttributesAdapter("_stop_words_id"),
    "scipy.cKDTree": DescribedValueAdapter(
        lambda tree: (ByValue(tree.data), tree.leafsize, ByValue(tree.boxsize))
    ),
    "scipy._spbase": CacheAttributesAdapter("_has_canonical_format", "_has_sorted_indices"),
    "pydantic.BaseModel": RecordAdapter(),
    # Its own pickle omits what `__init__` sets. Its state is the dict `_attrs`.
    "astropy.BaseColumnInfo": HandleAdapter(
        lambda info: info._attrs, reducer=lambda info: (type(info), (True,), info._attrs)
    ),
    "sympy.FunctionClass": SymbolicFunctionAdapter(),
    "pydicom.Dataset": DicomAdapter(),
    "bs4.BeautifulSoup": SoupAdapter(),
    **{f"patsy.{name}": AttributeAdapter() for name in _FORMULA_TYPES},
    # Unpickling would evaluate the formula again, in the globals of an arbitrary caller.
    "statsmodels.ModelData": AttributeAdapter(),
    "optuna.Study": StudyPartAdapter("study_name"),
    "optuna._StudyInfo": StudyPartAdapter("name"),
    "optuna.InMemoryStorage": StudyPartAdapter("_study_name_to_id"),
    "optuna.RDBStorage": StudyDatabaseAdapter(),
    "networkx.Graph": CacheAttributesAdapter("__networkx_cache__"),
}
