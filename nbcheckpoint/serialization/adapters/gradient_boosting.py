"""Adapters for the objects of LightGBM and XGBoost whose state is in native memory."""

from typing import Any

import numpy as np

from nbcheckpoint.errors import UnsupportedObjectError
from nbcheckpoint.serialization import reconstructors
from nbcheckpoint.serialization.adapter import Adapter, ObjectDescription, Patch
from nbcheckpoint.serialization.reconstruction.gradient_boosting import export_dataset, get_trees

_MATRIX_FIELDS = (
    *("label", "weight", "base_margin"),
    *("label_lower_bound", "label_upper_bound", "feature_weights"),
)


class LightGbmDatasetAdapter(Adapter):
    """An adapter for `lightgbm.Dataset`, which frees its raw data once it is constructed."""

    def describe_object(self, obj: Any) -> ObjectDescription:
        return ObjectDescription((type(obj), self._get_state(obj)))

    def reduce_object(self, obj: Any) -> Any:
        state = self._get_state(obj)
        return object.__new__, (type(obj),), state, None, None, reconstructors.fill_dataset

    def make_patch(self, obj: Any, arguments_changed: bool) -> Patch:
        return reconstructors.fill_dataset, obj, (self._get_state(obj),)

    def _get_state(self, obj: Any) -> tuple[dict[str, Any], bytes | None]:
        if obj._predictor is not None:
            raise UnsupportedObjectError("a LightGBM Dataset refers to an initial model")
        attributes = {name: value for name, value in sorted(vars(obj).items()) if name != "_handle"}
        return attributes, None if obj._handle is None else export_dataset(obj)


class LightGbmBoosterAdapter(Adapter):
    """An adapter for `lightgbm.Booster`, whose pickle can predict but not continue training."""

    def describe_object(self, obj: Any) -> ObjectDescription:
        state, arguments = super().describe_object(obj)
        if _is_training(obj):
            state = state, obj.train_set, obj.valid_sets
        return ObjectDescription(state, arguments)

    def reduce_object(self, obj: Any) -> Any:
        if not _is_training(obj):
            return super().reduce_object(obj)
        if obj._Booster__set_objective_to_none:
            raise UnsupportedObjectError("a LightGBM Booster is training with a custom objective")
        validation_sets = list(zip(obj.valid_sets, obj.name_valid_sets, strict=True))
        arguments = (obj.params, obj.train_set, validation_sets, obj.current_iteration())
        names = ("best_iteration", "best_score", "_train_data_name")
        state = (get_trees(obj), {name: getattr(obj, name) for name in names})
        setter = reconstructors.fill_training_booster
        return reconstructors.create_training_booster, arguments, state, None, None, setter

    def make_patch(self, obj: Any, arguments_changed: bool) -> Patch:
        if _is_training(obj):
            raise UnsupportedObjectError("a hit cannot update a LightGBM Booster")
        return super().make_patch(obj, arguments_changed)


def _is_training(booster: Any) -> bool:
    return "train_set" in vars(booster)


class MatrixAdapter(Adapter):
    """An adapter for `xgboost.DMatrix`. A subclass, such as `QuantileDMatrix`, is only keyed."""

    def describe_object(self, obj: Any) -> ObjectDescription:
        data = obj.get_data()
        state = [type(obj), data.shape, data.indptr, data.indices, data.data, _get_fields(obj)]
        if hasattr(obj, "max_bin"):
            state += obj.get_quantile_cut()
        if _has_categories(obj):
            state.append(obj.get_categories(export_to_arrow=True).to_arrow())
        return ObjectDescription(state)

    def reduce_object(self, obj: Any) -> Any:
        if type(obj).__name__ != "DMatrix" or _has_categories(obj):
            raise UnsupportedObjectError("only a plain DMatrix without categories can be saved")
        return reconstructors.create_matrix, (obj.get_data(), _get_fields(obj))

    def make_patch(self, obj: Any, arguments_changed: bool) -> Patch:
        raise UnsupportedObjectError("a DMatrix cannot be changed in place")


def _has_categories(matrix: Any) -> bool:
    return "c" in (matrix.feature_types or ())


def _get_fields(matrix: Any) -> dict[str, Any]:
    """Return copies of the metadata of `matrix`, as keyword arguments of its constructor."""
    arrays = {name: np.array(matrix.get_float_info(name)) for name in _MATRIX_FIELDS}
    arrays["group"] = matrix.get_group()
    names = {"feature_names": matrix.feature_names, "feature_types": matrix.feature_types}
    return {name: array for name, array in arrays.items() if array.size} | names


ADAPTERS: dict[str, Adapter] = {
    "lightgbm.Dataset": LightGbmDatasetAdapter(),
    "lightgbm.Booster": LightGbmBoosterAdapter(),
    "xgboost.DMatrix": MatrixAdapter(),
}
