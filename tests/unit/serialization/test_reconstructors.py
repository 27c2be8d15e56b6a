"""New pickles refer to no module of this project other than `reconstructors`."""

import io
import pickle
from functools import partial

import pytest

import nbcheckpoint
from nbcheckpoint import errors
from nbcheckpoint.serialization.pickle_names import RECONSTRUCTORS_MODULE
from tests.unit.serialization.samples import dump_value

ERROR_CLASSES = [
    value
    for value in vars(errors).values()
    if isinstance(value, type) and issubclass(value, BaseException)
]


class RecordingUnpickler(pickle.Unpickler):
    def __init__(self, data):
        super().__init__(io.BytesIO(data))
        self.module_names = set()

    def find_class(self, module, name):
        self.module_names.add(module)
        return super().find_class(module, name)


def add_one(number):
    return number + 1


def create_worker_error():
    error = ValueError("item")
    error.__cause__ = errors.WorkerTraceback("traceback")
    return error


VALUES = {
    "step": nbcheckpoint.step(add_one),
    "partial of a step": partial(nbcheckpoint.step(add_one), 1),
    "step decorator": nbcheckpoint.step(version=2),
    "migration decorator": nbcheckpoint.migration("labels"),
    "pipeline": nbcheckpoint.Pipeline("numbers", [add_one]),
    "pipeline method": nbcheckpoint.Pipeline("numbers", [add_one]).run,
    "pipeline error": nbcheckpoint.PipelineError("message", "add_one", {}),
    "error of a worker": create_worker_error(),
    **{cls.__name__: cls("message") for cls in ERROR_CLASSES},
}


@pytest.mark.parametrize("value", VALUES.values(), ids=VALUES)
def test_pickle_names_only_reconstructors(value):
    data = b"".join(dump_value(value).chunks)
    unpickler = RecordingUnpickler(data)
    assert type(unpickler.load()) is type(value)
    own_modules = {name for name in unpickler.module_names if name.startswith("nbcheckpoint")}
    assert own_modules == {RECONSTRUCTORS_MODULE}
    assert b"nbcheckpoint.api" not in data  # A closure would name it as its scope.
