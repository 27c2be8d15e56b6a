import functools

import pytest

from nbcheckpoint.errors import CheckpointError
from nbcheckpoint.serialization.scopes import FUNCTION_ARGUMENT
from nbcheckpoint.steps.definition import Step, StepOptions, get_function_name, get_step


def ask(text, temperature=0.0, *, client=None, **extra):
    pass


def bind_values(function, args, kwargs, **options):
    values = Step(function, StepOptions(**options)).bind_arguments(function, args, kwargs).values
    assert values.pop(FUNCTION_ARGUMENT) is function
    return values


@pytest.mark.parametrize(
    ("args", "kwargs"), [(("a",), {}), ((), {"text": "a"}), (("a", 0.0), {"client": None})]
)
def test_equivalent_spellings_have_the_same_arguments(args, kwargs):
    assert bind_values(ask, args, kwargs) == {"text": "a"}


@pytest.mark.parametrize("temperature", [0, False, -0.0])
def test_value_that_only_equals_the_default_is_kept(temperature):
    assert bind_values(ask, ("a", temperature), {})["temperature"] is temperature


def test_default_of_a_decorated_function_is_kept():
    @functools.wraps(ask)
    def wrapper(text, temperature=1.0):
        pass

    assert bind_values(wrapper, ("a", 0.0), {}) == {"text": "a", "temperature": 0.0}


def test_ignored_arguments_are_removed_and_listed():
    step = Step(ask, StepOptions(ignore=("client", "timeout")))
    arguments = step.bind_arguments(ask, ("a",), {"client": 1, "timeout": 2, "seed": 3})
    assert arguments.values == {"text": "a", "extra": {"seed": 3}, FUNCTION_ARGUMENT: ask}
    assert [key.name for key in arguments.ignored_inputs] == ["<call>.client", "<call>.timeout"]


def test_arguments_that_do_not_fit_the_signature_are_kept_whole():
    assert bind_values(ask, (1, 2, 3), {}) == {"args": (1, 2, 3), "kwargs": {}}


def test_only_the_item_varies_in_a_map():
    step = Step(ask, StepOptions())
    assert step.bind_item(ask, ("a",), {"client": 1}, 0.5).varying_parameters == ["temperature"]


def test_step_is_cached_until_its_options_or_defaults_change():
    def scale(value, factor=1):
        pass

    step = get_step(scale, StepOptions())
    assert get_step(scale, StepOptions().to_values()) is step
    scale.__defaults__ = (2,)
    reloaded_step = get_step(scale, StepOptions())
    assert reloaded_step is not step
    assert get_step(scale, StepOptions(version=2)) is not reloaded_step


def test_stored_options_are_a_plain_tuple():
    values = StepOptions(2, 60.0, ("a",), ("b",)).to_values()
    assert (type(values), values) == (tuple, (2, 60.0, ("a",), ("b",), False, None, None))


def test_generator_function_is_rejected():
    def generate():
        yield

    with pytest.raises(CheckpointError, match="generate is a generator function"):
        Step(generate, StepOptions())


def test_function_name_omits_locals():
    assert get_function_name(lambda: 0) == "test_function_name_omits_locals.<lambda>"
    assert get_function_name(functools.partial(ask)) == "partial"


def test_each_warning_is_emitted_once():
    step = Step(ask, StepOptions())
    with pytest.warns(UserWarning, match="ask: ") as warnings:
        for message in ("first", "first", "second"):
            step.warn_once(message)
    assert [str(warning.message) for warning in warnings] == ["ask: first", "ask: second"]
