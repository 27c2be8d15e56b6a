"""Retry settings and their jitter are not inputs."""

import random

import pytest

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:backoff")

STEP = """
{helper_decorator}
def request(row): return work(row["text"]) or next(attempts) or 1 / 0
@step(ignore="attempts")
{step_decorator}
def ask(row, model="small"): return request({{"text": row["text"]}})
"""
IMPORTS = """
import backoff, itertools, stamina, tenacity
stamina.instrumentation.get_on_retry_hooks()  # This may import rich, which draws a number.
attempts = itertools.repeat(1)
"""
DECORATORS = {
    "tenacity": "@tenacity.retry(stop=tenacity.stop_after_attempt({}), wait=tenacity.wait_random(0, 1e-6))",
    "backoff": "@backoff.on_exception(backoff.constant, ArithmeticError, max_tries={}, interval=1e-6)",
    "stamina": "@stamina.retry(on=ArithmeticError, attempts={}, wait_initial=0, wait_jitter=1e-6)",
}


def define_step(main, helper_decorator="", step_decorator=""):
    main.run(STEP.format(helper_decorator=helper_decorator, step_decorator=step_decorator))


@pytest.mark.parametrize("decorator", DECORATORS.values(), ids=DECORATORS)
@pytest.mark.parametrize("target", ["helper_decorator", "step_decorator"])
def test_adding_or_editing_a_retry_decorator_keeps_the_calls(main, decorator, target):
    main.run(IMPORTS)
    define_step(main)
    assert main.run("ask({'text': 'a'})") == ["a"]
    for attempt_count in (2, 5):
        define_step(main, **{target: decorator.format(attempt_count)})
        assert main.run("ask({'text': 'a', 'id': 1}, model='small')") == []


@pytest.mark.parametrize("decorator", DECORATORS.values(), ids=DECORATORS)
def test_jitter_does_not_use_the_global_generator(main, decorator):
    main.run(IMPORTS + "\nattempts = iter([0, 0, 1])")
    define_step(main, decorator.format(5))
    state = random.getstate()
    assert main.run("ask({'text': 'a'}), ask({'text': 'a'})") == ["a"] * 3
    assert random.getstate() == state


@pytest.mark.parametrize(
    "decorator",
    [
        "@tenacity.retry(retry=tenacity.retry_if_result(lambda result: result == {}))",
        "@tenacity.retry(stop=tenacity.stop_after_attempt({}), retry_error_callback=id)",
        "@tenacity.retry(before=lambda state: print({}))",
        "@backoff.on_predicate(backoff.constant, max_tries={})",
        "@backoff.on_exception(backoff.expo, OSError, max_tries={}, raise_on_giveup=False)",
    ],
)
def test_settings_that_affect_the_result_are_inputs(main, decorator):
    main.run(IMPORTS)
    for number in (2, 3):
        define_step(main, decorator.format(number))
        assert main.run("ask({'text': 'a'})") == ["a"]


def test_call_that_changes_retry_settings_is_not_cached(main):
    main.run(IMPORTS)
    define_step(main, "@tenacity.retry")
    main.run("@step(ignore='attempts')\ndef configure(): request.retry.reraise = True")
    with pytest.warns(UserWarning, match="it changes `request`"):
        main.run("configure()")


def test_client_retries_and_timeout_are_not_inputs_but_a_change_is_detected(main):
    main.run("""
        import openai
        client = openai.OpenAI(base_url="http://127.0.0.1:9", api_key="dummy", max_retries=0)
        @step
        def ask(): return work("ask") or client is not None
        @step
        def configure(): client.max_retries = 7
        @step
        def get_delay(): return client._calculate_retry_timeout(1, options) > 0
        options = openai._models.FinalRequestOptions(method="get", url="/")
        ask()
    """)
    assert main.run("client = client.with_options(max_retries=5, timeout=9)\nask()") == []
    assert main.run("client = client.with_options(base_url='http://127.0.0.1:8')\nask()") == ["ask"]
    with pytest.warns(UserWarning, match="client's settings"):
        main.run("configure()")
    state = random.getstate()
    main.run("get_delay()")
    assert random.getstate() == state
