"""Reconstructors for the native data sets and boosters of LightGBM and XGBoost."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

lazy import lightgbm
lazy import xgboost

from nbcheckpoint.errors import UnsupportedObjectError
from nbcheckpoint.serialization.pickle_names import reconstructor


@contextmanager
def _suppress_log() -> Iterator[None]:
    """Discard the messages that LightGBM prints during the block."""
    logger = lightgbm.basic._LOGGER
    lightgbm.basic._LOGGER = SimpleNamespace(info=len, warning=len)
    try:
        yield
    finally:
        lightgbm.basic._LOGGER = logger


def export_dataset(dataset: Any) -> bytes:
    """Return the binned data of the constructed LightGBM `dataset`, which only a file exposes."""
    with TemporaryDirectory() as directory, _suppress_log():
        path = Path(directory, "dataset.bin")
        dataset.save_binary(path)
        return path.read_bytes()


@reconstructor
def fill_dataset(target: Any, state: tuple[dict[str, Any], bytes | None]) -> None:
    """Set the attributes and the binned data in `state` on the LightGBM data set `target`.

    Raises:
        UnsupportedObjectError: `target` is constructed, and has other features.
    """
    attributes, content = state
    handle = vars(target).get("_handle")  # A booster may use it, so it is never replaced.
    vars(target).update(attributes, _handle=handle)
    if content is None:
        return
    with TemporaryDirectory() as directory, _suppress_log():
        if handle is None:
            path = Path(directory, "dataset.bin")
            path.write_bytes(content)
            source = lightgbm.Dataset(path, params=target.get_params()).construct()
            target._handle, source._handle = source._handle, None
        for name in ("label", "weight", "group", "init_score", "position"):
            if attributes[name] is not None:
                target.set_field(name, attributes[name])
        target.version = attributes["version"]
    if handle is not None and export_dataset(target) != content:
        raise UnsupportedObjectError("a hit cannot change the features of a LightGBM Dataset")


@reconstructor
def create_training_booster(
    parameters: dict[str, Any], train_set: Any, validation_sets: list[Any], iteration_count: int
) -> Any:
    """Create a LightGBM booster, and repeat its updates, since its training state has no export.

    Args:
        validation_sets: Pairs of a data set and its name.
    """
    with _suppress_log():
        booster = lightgbm.Booster(parameters, train_set)
        for dataset, name in validation_sets:
            booster.add_valid(dataset, name)
        for _ in range(iteration_count):
            booster.update()
    return booster


def get_trees(booster: Any) -> str:
    """Return the text of all trees of the LightGBM `booster`."""
    return str(booster.model_to_string(num_iteration=-1).partition("end of trees")[0])


@reconstructor
def fill_training_booster(target: Any, state: tuple[str, dict[str, Any]]) -> None:
    """Check that `target` has the trees in `state`, and set the attributes in `state`.

    Raises:
        UnsupportedObjectError: The repeated updates produced other trees.
    """
    trees, attributes = state
    if get_trees(target) != trees:
        raise UnsupportedObjectError("the training state of a LightGBM Booster cannot be rebuilt")
    vars(target).update(attributes)


@reconstructor
def create_matrix(data: Any, fields: dict[str, Any]) -> Any:
    """Create an XGBoost `DMatrix` from the sparse matrix `data` and the keywords `fields`."""
    return xgboost.DMatrix(data, **fields)
