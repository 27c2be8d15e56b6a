import os
import warnings

import pytest

from nbcheckpoint.cache.occurrences import restart_numbering
from nbcheckpoint.errors import CheckpointError
from nbcheckpoint.steps import context

MEASURE = """
    @step({options})
    def measure(text, verbose=False): return work(text) or len(text) or None
"""


def start_cell():
    context.clear_context()
    restart_numbering()


def test_key_replaces_the_arguments_of_calls_and_items(main):
    main.run(MEASURE.format(options="key=lambda text, verbose=False: text.lower()"))
    assert main.run("measure('a'); measure('A', verbose=True); measure('b')") == ["a", "b"]
    assert main.run("lengths = nbcheckpoint.map(measure, ['B', 'cc', 'ddd'])") == ["cc", "ddd"]
    assert main.namespace["lengths"] == [1, 2, 3]


def test_edited_key_does_not_reuse_the_result_of_other_arguments(main):
    code = "@step(key=lambda a, b: {})\ndef subtract(a, b): return a - b"
    main.run(code.format("a") + "\nsubtract(1, 2)")
    main.run(code.format("b"))
    assert main.evaluate("subtract(5, 1)") == 4


def test_key_that_raises_warns_once_and_the_calls_are_cached(main):
    main.run(MEASURE.format(options="key=lambda text: {}[text]"))
    with pytest.warns(UserWarning, match="`key` raised KeyError") as caught:
        assert main.run("measure('a'), measure('b'), measure('a')") == ["a", "b"]
    assert len(caught) == 1


@pytest.mark.parametrize("option", ["key='text'", "cache_if=True", "key=asyncio.sleep"])
def test_option_that_is_not_a_function_is_rejected(main, option):
    with pytest.raises(CheckpointError, match="must be a function"):
        main.run(f"import asyncio\nstep({option})")


def test_cache_if_applies_to_new_and_stored_results(main):
    main.run(MEASURE.format(options=""))
    main.run("measure(''), measure('a')")
    main.run(MEASURE.format(options="cache_if=lambda length: length == 1"))
    assert main.run("[measure(text) for text in ('', 'a', 'bb', 'bb')]") == ["", "bb", "bb"]
    main.run(MEASURE.format(options=""))
    assert main.run("measure('bb')") == ["bb"]


def test_cache_if_that_raises_warns_once_and_loses_no_result(main):
    main.run(MEASURE.format(options="cache_if=lambda length: {}[length]"))
    with pytest.warns(UserWarning, match="`cache_if` raised KeyError") as caught:
        assert main.evaluate("measure('a'), measure('bb')") == (1, 2)
    assert len(caught) == 1
    main.run(MEASURE.format(options="cache_if=bool"))
    assert main.run("measure('a'), measure('bb')") == []


def test_is_cached_validates_inputs_and_has_no_effect(main, capsys):
    main.run("rate = 1\n@step\ndef label(row): print(1); row['rate'] = rate\nlabel({})")
    assert main.run("row = {}\nanswers = label.is_cached(row), label.is_cached({1: 2})") == []
    assert main.evaluate("answers, row") == ((True, False), {})
    assert capsys.readouterr().out == "1\n"
    main.run("rate = 2")
    assert not main.evaluate("label.is_cached({})")


def test_invalidate_affects_one_call_and_the_callers(main):
    main.run(MEASURE.format(options=""))
    main.run("@step\ndef total(): return work('total') or measure('a') + measure('b')\ntotal()")
    assert not main.evaluate("measure.invalidate('c')")
    assert main.run("total()") == []
    for _ in range(2):
        assert main.evaluate("measure.invalidate(text='a')")
        assert main.run("total(), total()") == ["total", "a"]


def test_invalidate_covers_numbered_calls_and_equal_items(main):
    main.run("import os\n@step\ndef sample(size): return work(size) or os.urandom(size)")
    code = "sample(1), sample(1), sample(1), nbcheckpoint.map(sample, [2, 2]), sample(3)"
    main.run(code)
    start_cell()
    main.run("sample.invalidate(1), sample.invalidate(2)")
    assert main.run(code) == [1, 1, 1, 2, 2]


def test_controls_of_methods_and_coroutine_functions(main):
    main.run("""
        import asyncio
        class Model:
            @step
            async def predict(self, number): return work(number)
        model = Model()
        asyncio.run(model.predict(1))
    """)
    assert main.evaluate("model.predict.is_cached(model, 1)")
    with pytest.raises(CheckpointError, match="pass the instance first"):
        main.run("model.predict.invalidate(1)")
    assert main.run("Model.predict.invalidate(model, 1)\nasyncio.run(model.predict(1))") == [1]


def test_step_that_asks_is_cached_is_not_restored(main):
    main.run(MEASURE.format(options=""))
    main.run("@step\ndef is_done(): return measure.is_cached('a')")
    assert main.evaluate("is_done(), measure('a'), is_done()") == (False, 1, True)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ("@step\ndef ask(text): nbcheckpoint.spend(2)", "its code changed (`adopt ask` would"),
        ("ask.invalidate('a'), ask.invalidate('b')", "it was invalidated"),
        ("ask = step(cache_if=bool)(ask.__wrapped__)", "`cache_if` did not accept its result"),
        ("ask = step(version=2)(ask.__wrapped__)", "its version changed"),
        ("os.environ['NBCHECKPOINT_FORCE'] = '1'", "it was forced"),
    ],
)
def test_repeated_paid_calls_are_explained_once(main, capsys, monkeypatch, edit, cause):
    monkeypatch.setenv("NBCHECKPOINT_FORCE", "0")
    main.namespace["os"] = os
    main.run("@step\ndef ask(text): nbcheckpoint.spend(1)\nask('a'), ask('b')")
    main.run(edit)
    with warnings.catch_warnings(action="error"):
        main.run("ask('new'), ask('a'), ask('b')")
    (line,) = "".join(capsys.readouterr()).splitlines()
    assert f"running again, because {cause}" in line
