"""Old names resolve to their replacements. The format fixtures cover the whole table."""

from types import CellType

import cloudpickle
import pytest

import nbcheckpoint
from nbcheckpoint import CheckpointError, errors
from nbcheckpoint.serialization import rebuild
from nbcheckpoint.serialization.function_source import StoredCode
from nbcheckpoint.serialization.loader import load_object
from nbcheckpoint.serialization.old_formats import find_replacement, find_source
from nbcheckpoint.serialization.rebuild import DefinitionResolver
from tests.unit.serialization.samples import round_trip


def load_old_closure(qualified_name, **variables):
    """Load a nested function of the old module `nbcheckpoint.functions`."""
    stored = StoredCode(b"", {"co_qualname": qualified_name, "co_freevars": tuple(variables)})
    make_function = find_replacement("nbcheckpoint.state.rebuild", "make_function")
    return make_function(
        stored, "nbcheckpoint.functions", (*map(CellType, variables.values()),), ""
    )


@pytest.mark.parametrize(
    ("module", "name"),
    [("builtins", "len"), ("typing", "List")],
)
def test_other_names_are_imported(module, name):
    assert find_replacement(module, name) is None


def test_method_of_a_moved_class_resolves():
    method = find_replacement("nbcheckpoint.engine.steps.pipeline", "Pipeline.run")
    assert method is nbcheckpoint.Pipeline.run


def test_old_step_decorator_keeps_its_options_and_can_be_saved_again():
    options = (2, None, (), ())
    decorator = load_old_closure("step.<locals>.decorate", declared=options)
    assert round_trip(decorator)(len).__step__ == (len, options)


def test_unknown_closure_of_an_old_module_is_missing_code():
    assert rebuild.is_missing_code(load_old_closure("other.<locals>.inner"))


def test_bytecode_of_an_old_format_is_never_a_code_object():
    data = cloudpickle.dumps({"code": compile("1", "", "eval"), "function": lambda: 1, "size": 2})
    resolver = DefinitionResolver(id, id)
    values = load_object([data], [], [], resolver, str)
    assert (type(values["code"]), values["size"]) == (StoredCode, 2)
    assert resolver.list_missing_code()[0] == "<module>"
    with pytest.raises(CheckpointError, match="cannot be rebuilt"):
        values["function"]()


def test_old_lambda_is_selected_by_position():
    line = "pair = lambda x: x + x, lambda x: x * x\n"
    exec(line, namespace := {})
    sources = [
        find_source(StoredCode.from_code(function.__code__), line)[1].strip()
        for function in namespace["pair"]
    ]
    assert sources == ["lambda x: x + x", "lambda x: x * x"]


@pytest.mark.parametrize("edited", ["x.real + 3", "x.imag + 1000", "x.real + 1000 + y"])
def test_old_source_that_disagrees_with_the_code_is_rejected(edited):
    exec(original := "def f(x):\n    return x.real + 1000\n", namespace := {})
    stored = StoredCode.from_code(namespace["f"].__code__)
    assert find_source(stored, original) == ("function", original)
    assert find_source(stored, f"def f(x):\n    return {edited}\n") is None


@pytest.mark.parametrize(
    ("module", "name", "expected"),
    [
        ("engine.steps.dispatch", "WorkerTraceback", errors.WorkerTraceback),
        ("state.adapter", "Unsupported", errors.UnsupportedObjectError),
        ("state.failures", "Unsupported", errors.UnsupportedObjectError),
        ("store.remotes.connection", "Unanswered", errors.RemoteTimeoutError),
        ("store.remotes.connection", "Overdue", errors.DeadlineExceededError),
    ],
)
def test_old_exception_loads(module, name, expected):
    data = f"cnbcheckpoint.{module}\n{name}\n(Vmessage\ntR.".encode()
    error = load_object([data], [], [], DefinitionResolver(id, id), str)
    assert (type(error), error.args) == (expected, ("message",))


def test_old_migration_decorator_can_be_saved_again():
    decorator = load_old_closure("migration.<locals>.register", place=("labels", 1))
    with pytest.raises(CheckpointError, match="The migration of labels must be a plain function"):
        round_trip(decorator)(None)
