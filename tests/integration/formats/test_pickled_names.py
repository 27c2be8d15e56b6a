"""New pickles refer to one module of this project, whose names and parameters never change."""

import inspect
import io
import pickle
import subprocess
import sys
from contextlib import suppress
from functools import partial

import pytest

import nbcheckpoint
from nbcheckpoint import errors
from nbcheckpoint.errors import UnsupportedObjectError
from nbcheckpoint.serialization import reconstructors
from nbcheckpoint.serialization.adapters import registry
from nbcheckpoint.serialization.containers import get_accessor
from nbcheckpoint.serialization.iterators import list_leaf_iterators
from nbcheckpoint.serialization.pickler import PicklerOptions, dump_object
from nbcheckpoint.serialization.scopes import UNBOUND
from nbcheckpoint.serialization.secrets import SecretRegistry

# The number of parameters of each name that format 4 stores, or None if it is not a function.
STORED_NAMES = {
    "EmptySlot": None,
    "StoredCode": None,
    "UNBOUND": None,
    "LiveFrameMemory": None,
    "add_cached_results": 3,
    "advance_iterator": 2,
    "clear_cached_attributes": 2,
    "close_resource": 1,
    "concatenate_polars_series": 2,
    "create_array_subclass": 3,
    "create_array_view": 8,
    "correct_raw_state": 2,
    "create_cached_function": 2,
    "patch_raw_state": 4,
    "create_cell": 0,
    "create_class": 4,
    "create_slotted_class": 4,
    "create_closed_buffer": 1,
    "create_closed_connection": 1,
    "create_closed_cursor": 2,
    "create_struct_class": 6,
    "create_closed_database": 2,
    "create_closed_socket": 4,
    "create_finished_task": 3,
    "create_closed_file": 2,
    "create_code": 2,
    "create_device_memory": 2,
    "create_eager_object": 4,
    "create_exception": 3,
    "create_exception_summary": 3,
    "create_figure": 1,
    "create_finished_future": 3,
    "create_finished_thread": 1,
    "create_forward_reference": 4,
    "create_function": 4,
    "create_hook_owner": 2,
    "create_jitted_function": 2,
    "create_lazy_object": 2,
    "create_lazy_proxy": 2,
    "create_lock": 1,
    "create_match": 3,
    "create_matrix": 2,
    "create_non_leaf_tensor": 4,
    "create_owned_definition": 3,
    "create_placeholder": 1,
    "create_polars_series": 4,
    "create_quantity": 2,
    "create_sentinel": 3,
    "create_shared_block": 5,
    "create_step": 2,
    "create_strided_array": 5,
    "create_subclass_instance": 3,
    "create_tensor": 4,
    "create_training_booster": 4,
    "create_unit_registry": 4,
    "create_weak_reference": 2,
    "declare_lazy_modules": 1,
    "fill_array": 4,
    "fill_buffer": 2,
    "fill_cached_values": 2,
    "fill_dataset": 2,
    "fill_definition": 2,
    "fill_dicom_dataset": 2,
    "fill_dict": 2,
    "fill_exception": 4,
    "fill_function": 2,
    "fill_image": 4,
    "fill_instance": 2,
    "fill_keras_layer": 2,
    "fill_lazy_object": 2,
    "fill_list": 2,
    "fill_mapping": 2,
    "fill_proxied_dict": 2,
    "fill_pandas_frame": 3,
    "fill_parametrized_module": 2,
    "fill_polars_frame": 2,
    "fill_quantity": 2,
    "fill_set": 2,
    "fill_special_dict": 2,
    "fill_subclass_instance": 2,
    "fill_tensor": 6,
    "fill_tensor_memory": 2,
    "fill_training_booster": 2,
    "get_application_unit_registry": 0,
    "get_block_references": 2,
    "get_frame_array": 3,
    "get_public_object": 1,
    "get_type_parameter": 2,
    "get_used_definition": 1,
    "make_read_only": 1,
    "open_image": 2,
    "open_memory_map": 6,
    "refill_container": 4,
    "refill_with_new_tuples": 3,
    "reserve_hook_ids": 2,
    "restore_set_layouts": 2,
    "resume_dict_iterator": 3,
    "resume_progress_bar": 5,
    "reuse_frame_memory": 5,
    "set_cell_contents": 2,
    "set_class_and_attributes": 3,
    "set_class_attributes": 2,
    "set_context_values": 3,
    "set_enum_attributes": 3,
    "set_image_state": 2,
    "set_iterator_position": 2,
    "set_pickled_state": 3,
    "set_raw_state": 2,
    "set_reduced_state": 6,
    "set_state_and_attributes": 2,
    "set_tensor_attributes": 2,
    "set_tensor_class_and_data": 3,
    "set_torch_generator_state": 2,
    "create_keras_layer": 3,
    "fill_singleton": 2,
    "get_singleton": 3,
    "share_class_state": 2,
    "update_attributes": 2,
    "create_generator": 1,
    "set_iterator_fields": 2,
    "set_exception_state": 2,
    "set_file_position": 2,
    "create_worker_iterator": 0,
    "queue_worker_restart": 2,
    "create_video_capture": 0,
    "set_widget_traits": 2,
    "create_finished_reader": 3,
    "create_xml_root": 4,
    "set_video_state": 2,
    "set_transaction_status": 2,
}
UNSUPPORTED_ERRORS = (UnsupportedObjectError, TypeError, ValueError)  # Pickle raises the last two.
# No adapter creates these: the pickler, the loader and the mutation detector do.
NAMES_WITHOUT_SAMPLE = {
    "add_cached_results",
    *("LiveFrameMemory", "get_frame_array", "reuse_frame_memory", "create_exception_summary"),
    *("create_shared_block", "get_block_references", "restore_set_layouts", "set_exception_state"),
    *("create_generator", "set_file_position"),
    *("create_worker_iterator", "queue_worker_restart"),
    *("get_used_definition", "create_placeholder", "declare_lazy_modules"),
    *("clear_cached_attributes", "refill_with_new_tuples", "fill_tensor_memory"),
    *("reserve_hook_ids", "share_class_state", "get_singleton", "fill_singleton"),
    *("create_device_memory", "create_slotted_class"),
}
# The libraries of these are slow to import, so only the tests of their adapters use them.
OPTIONAL_NAMES = {
    "create_xml_root",
    *("create_jitted_function", "create_matrix", "fill_keras_layer", "create_quantity"),
    *("fill_quantity", "create_unit_registry", "get_application_unit_registry"),
    *("create_closed_connection", "create_closed_cursor", "set_transaction_status"),
    *("create_keras_layer", "create_struct_class", "fill_dicom_dataset"),
}
OPTIONAL_PACKAGES = {
    "jaxlib",
    "jinja2",
    "keras",
    "lxml",
    "msgspec",
    "openpyxl",
    "optuna",
    "patsy",
    "pint",
    "plotly",
    "psycopg",
    "pydicom",
    "shapely",
    "sqlalchemy",
    "statsmodels",
    "sympy",
    "xgboost",
}


class RecordingUnpickler(pickle.Unpickler):
    """Records each global that the pickle `data` refers to."""

    def __init__(self, data):
        super().__init__(io.BytesIO(data))
        self.references = set()

    def find_class(self, module, name):
        self.references.add((module, name))
        return super().find_class(module, name)


def dump_inline(value):
    options = PicklerOptions({}, set(), is_inline=True)
    return b"".join(dump_object(value, options, SecretRegistry({})).chunks)


def iterate_pickles(obj):
    """Yield the pickles of `obj` and of each patch for it, where its adapter supports them."""
    adapter = registry.get_adapter(type(obj))
    with suppress(*UNSUPPORTED_ERRORS):
        yield dump_inline([obj])
    if accessor := get_accessor(type(obj)):
        yield dump_inline((accessor.fill, accessor.read_items(obj)))
    elif adapter.has_identity(obj) and adapter.tracks_mutations and obj is not UNBOUND:
        for arguments_changed in (False, True):
            with suppress(*UNSUPPORTED_ERRORS):
                function, _, arguments = adapter.make_patch(obj, arguments_changed)
                yield dump_inline((function, arguments))


def list_public_objects():
    error_classes = [
        value
        for value in vars(errors).values()
        if isinstance(value, type) and issubclass(value, BaseException)
    ]
    pipeline = nbcheckpoint.Pipeline("name", [nbcheckpoint.step(lambda results: 1)])
    return [
        *(getattr(nbcheckpoint, name) for name in [*nbcheckpoint.__all__, "map"]),
        *(error_class("message") for error_class in error_classes),
        *(pipeline, pipeline.run, nbcheckpoint.PipelineError("message", "step", {})),
        *(nbcheckpoint.step(version=2), partial(nbcheckpoint.save, "name"), UNBOUND),
    ]


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    from tests.integration.formats.adapter_samples import create_samples

    return create_samples(tmp_path_factory.mktemp("samples"))


@pytest.mark.h5py
def test_samples_use_every_adapter_class(samples):
    tables = [registry._COMMON_ADAPTERS, *(load() for load in registry._LIBRARY_ADAPTERS.values())]
    expected = {
        type(adapter)
        for table in tables
        for key, adapter in table.items()
        if key.partition(".")[0] not in OPTIONAL_PACKAGES
    }
    assert expected - {type(registry.get_adapter(type(obj))) for obj in samples} == set()


@pytest.mark.h5py
def test_pickles_refer_only_to_reconstructors(samples):
    references = set()
    for obj in [*samples, *list_public_objects()]:
        if inspect.isgenerator(obj):
            list_leaf_iterators(obj)  # A loop does this before it can save a progress bar.
        for data in iterate_pickles(obj):
            unpickler = RecordingUnpickler(data)
            unpickler.load()
            references |= unpickler.references
            # A function would store the module of its globals as a string, and not as a global.
            other_data = data.replace(reconstructors.__name__.encode(), b"")
            assert b"nbcheckpoint." not in other_data, type(obj)
    own_references = {pair for pair in references if pair[0].startswith("nbcheckpoint")}
    expected_names = STORED_NAMES.keys() - NAMES_WITHOUT_SAMPLE - OPTIONAL_NAMES
    assert own_references == {(reconstructors.__name__, name) for name in expected_names}


def test_stored_names_keep_their_parameters():
    names = [name for name in dir(reconstructors) if not name.startswith("_")]
    members = {name: getattr(reconstructors, name) for name in names}
    parameter_counts = {
        name: len(inspect.signature(member).parameters) if inspect.isfunction(member) else None
        for name, member in members.items()
    }
    assert parameter_counts == STORED_NAMES
    assert {member.__module__ for member in members.values()} == {reconstructors.__name__}


def test_reconstructors_and_old_names_import_no_optional_library():
    code = (
        "import sys, nbcheckpoint.serialization.old_formats\n"
        "print({'numpy', 'pandas', 'polars', 'pyarrow', 'torch', 'IPython'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
