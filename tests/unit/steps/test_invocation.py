import functools
import inspect

import pytest

from nbcheckpoint.errors import CheckpointError
from nbcheckpoint.steps.definition import StepOptions
from nbcheckpoint.steps.invocation import BoundFunction, create_step_wrapper


class Model:
    def predict(self, first, second, scale=1):
        return first, second, scale


def test_partials_methods_and_steps_are_unwrapped():
    model = Model()
    options = StepOptions(version=3)
    method = create_step_wrapper(Model.predict, options).__get__(model)
    bound = BoundFunction.from_callable(functools.partial(method, "a", scale=2), "map")
    assert bound == (Model.predict, options, (model, "a"), {"scale": 2})
    assert bound.invoke("b") == ("a", "b", 2)


def test_decorator_around_a_step_is_not_unwrapped():
    step = create_step_wrapper(abs, StepOptions(version=3))
    decorated = functools.wraps(step)(lambda number: -step(number))
    assert BoundFunction.from_callable(decorated, "map") == (decorated, StepOptions(), (), {})


def test_coroutine_function_keeps_its_kind_and_cannot_be_mapped():
    async def fetch(url):
        pass

    step = create_step_wrapper(fetch, StepOptions())
    assert inspect.iscoroutinefunction(step)
    with pytest.raises(CheckpointError, match="map cannot await"):
        BoundFunction.from_callable(step, "map")


def test_none_is_a_result(main):
    assert main.run("@step\ndef log(): work('log')\nlog(), log()") == ["log"]


@pytest.mark.parametrize("setting", ["NBCHECKPOINT_DISABLE", "NBCHECKPOINT_FORCE"])
def test_setting_makes_every_call_run(main, monkeypatch, setting):
    monkeypatch.setenv(setting, "1")
    assert main.run("@step\ndef log(): work('log')\nlog(), log()") == ["log", "log"]
    assert main.store.root.exists() == (setting == "NBCHECKPOINT_FORCE")
