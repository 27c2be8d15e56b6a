"""The only module of this project that stored pickles refer to.

Each name below, with its parameters, is part of the stored format: add names, but never rename or
remove one. The definitions may move, because `pickle_names.reconstructor` makes pickles record
this module in place of the defining one. Optional libraries are imported only on first use.
"""

# ruff: noqa: F401
# mypy: implicit-reexport
from nbcheckpoint.serialization.exception_chains import (
    create_exception_summary,
    fill_exception,
    set_exception_state,
)
from nbcheckpoint.serialization.function_source import StoredCode
from nbcheckpoint.serialization.iterators import (
    advance_iterator,
    resume_dict_iterator,
    resume_progress_bar,
)
from nbcheckpoint.serialization.pickle_names import create_step, get_public_object
from nbcheckpoint.serialization.rebuild import (
    create_code,
    create_function,
    create_owned_definition,
    create_placeholder,
    fill_definition,
    fill_function,
    get_used_definition,
    set_iterator_position,
)
from nbcheckpoint.serialization.reconstruction.containers import (
    EmptySlot,
    clear_cached_attributes,
    create_subclass_instance,
    fill_buffer,
    fill_dict,
    fill_instance,
    fill_list,
    fill_mapping,
    fill_proxied_dict,
    fill_set,
    fill_singleton,
    fill_special_dict,
    fill_subclass_instance,
    get_singleton,
    refill_container,
    refill_with_new_tuples,
    set_class_and_attributes,
    set_reduced_state,
    set_state_and_attributes,
    share_class_state,
    update_attributes,
)
from nbcheckpoint.serialization.reconstruction.definitions import (
    add_cached_results,
    create_cached_function,
    create_cell,
    create_class,
    create_lazy_proxy,
    create_sentinel,
    declare_lazy_modules,
    set_cell_contents,
    set_class_attributes,
    set_enum_attributes,
)
from nbcheckpoint.serialization.reconstruction.handles import (
    create_closed_socket,
    create_finished_task,
    set_widget_traits,
)
from nbcheckpoint.serialization.reconstruction.native_iterators import (
    create_generator,
    set_file_position,
    set_iterator_fields,
)
from nbcheckpoint.serialization.reconstruction.raw_state import (
    correct_raw_state,
    create_slotted_class,
    patch_raw_state,
    set_pickled_state,
    set_raw_state,
)
from nbcheckpoint.serialization.reconstruction.stdlib import (
    close_resource,
    create_closed_buffer,
    create_closed_database,
    create_closed_file,
    create_exception,
    create_finished_future,
    create_finished_reader,
    create_finished_thread,
    create_lock,
    create_match,
    create_weak_reference,
    set_context_values,
)
from nbcheckpoint.serialization.reconstruction.third_party import (
    create_figure,
    create_jitted_function,
    create_keras_layer,
    create_quantity,
    create_unit_registry,
    fill_dicom_dataset,
    fill_image,
    fill_keras_layer,
    fill_pandas_frame,
    fill_quantity,
    get_application_unit_registry,
    open_image,
    set_image_state,
)
from nbcheckpoint.serialization.reconstruction.video import create_video_capture, set_video_state
from nbcheckpoint.serialization.scopes import UNBOUND
from nbcheckpoint.serialization.set_order import restore_set_layouts
from nbcheckpoint.serialization.type_expressions import (
    create_eager_object,
    create_forward_reference,
    create_lazy_object,
    fill_cached_values,
    fill_lazy_object,
    get_type_parameter,
)
lazy from nbcheckpoint.serialization.reconstruction.data_loader import (
    create_worker_iterator,
    queue_worker_restart,
)
lazy from nbcheckpoint.serialization.reconstruction.gradient_boosting import (
    create_matrix,
    create_training_booster,
    fill_dataset,
    fill_training_booster,
)
lazy from nbcheckpoint.serialization.reconstruction.lxml import create_xml_root
lazy from nbcheckpoint.serialization.reconstruction.msgspec import create_struct_class
lazy from nbcheckpoint.serialization.reconstruction.numpy import (
    create_array_subclass,
    create_array_view,
    create_strided_array,
    fill_array,
    make_read_only,
    open_memory_map,
)
lazy from nbcheckpoint.serialization.reconstruction.pandas import (
    LiveFrameMemory,
    create_shared_block,
    get_block_references,
    get_frame_array,
    reuse_frame_memory,
)
lazy from nbcheckpoint.serialization.reconstruction.polars import (
    concatenate_polars_series,
    create_polars_series,
    fill_polars_frame,
)
lazy from nbcheckpoint.serialization.reconstruction.psycopg import (
    create_closed_connection,
    create_closed_cursor,
    set_transaction_status,
)
lazy from nbcheckpoint.serialization.reconstruction.torch import (
    create_device_memory,
    create_hook_owner,
    create_non_leaf_tensor,
    create_tensor,
    fill_parametrized_module,
    fill_tensor,
    fill_tensor_memory,
    reserve_hook_ids,
    set_tensor_attributes,
    set_tensor_class_and_data,
    set_torch_generator_state,
)
