"""Failed requests, functions that change state, and stored results that make a cell fail."""

from http import HTTPStatus

import pytest

CLIENTS = """
    import asyncio, httpx, label_api, openai, urllib.error
    from concurrent.futures import ThreadPoolExecutor
    options = dict(base_url=url, api_key="dummy", max_retries=0)
    client, async_client = openai.OpenAI(**options), openai.AsyncOpenAI(**options)
    usage = {"tokens": 0}
"""
COUNTING_FUNCTION = """
    def ask(text):
        label = client.post(text, cast_to=str)
        usage["tokens"] += 1
        return label
"""
STATEFUL_CALLERS = {
    "counter": (COUNTING_FUNCTION, "labels = list(map(ask, texts))"),
    "thread": (
        COUNTING_FUNCTION,
        "with ThreadPoolExecutor(1) as pool:\n"
        "    labels = [pool.submit(ask, text).result() for text in texts]",
    ),
    "task": (
        COUNTING_FUNCTION.replace("def", "async def").replace("client", "await async_client"),
        "labels = [await ask(text) for text in texts]",
    ),
    "cheap_calls": (
        "def ask(text):\n    return text and client.post(text, cast_to=str)",
        "padded = [item for text in texts for item in [''] * 1000 + [text]]\n"
        "labels = list(filter(None, map(ask, padded)))",
    ),
}
PLACEHOLDER_BODIES = {
    "urllib": "return label_api.request_label(url, text)",
    "httpx": "return httpx.get(f'{url}/{text}', trust_env=False).raise_for_status().text",
    "openai": "return client.post(text, cast_to=str)",
}


@pytest.fixture
def run_cell(kernel, api, name):
    """Return a function that runs a checkpointed cell, and returns its requests and its output."""
    kernel.run(f"url = {api.url!r}")
    kernel.run(CLIENTS)

    def run_source(source, options=""):
        result = kernel.try_run(f"%%checkpoint {name} {options}\n{source}")
        return "".join(api.take_texts()), result.text

    return run_source


def reject_request(api, rejected_number):
    api.before_reply = lambda number: number == rejected_number and HTTPStatus.TOO_MANY_REQUESTS


@pytest.mark.parametrize(("setup", "source"), STATEFUL_CALLERS.values(), ids=STATEFUL_CALLERS)
def test_answered_request_of_a_client_is_not_repeated(run_cell, kernel, api, setup, source):
    kernel.run(setup)
    kernel.run("texts = 'abc'")
    reject_request(api, 3)
    assert run_cell(source)[0] == "abc"
    reject_request(api, None)
    kernel.run("texts = 'zabca'; usage['tokens'] = 100")
    requests, text = run_cell(source)
    assert (requests, "reusing 2 calls" in text, "not cached" in text) == ("zca", True, False)
    assert kernel.evaluate("labels") == list("ZABCA")
    assert kernel.evaluate("usage['tokens']") == (105 if "usage" in setup else 100)
    assert run_cell(source, "--force")[0] == "zabca"


@pytest.mark.parametrize("body", PLACEHOLDER_BODIES.values(), ids=PLACEHOLDER_BODIES)
def test_placeholder_for_a_failed_request_is_not_cached(run_cell, kernel, api, body):
    kernel.run(f"""
        def ask(text):
            try:
                {body}
            except Exception:
                return "?"
        def ask_all(texts):
            return "".join(map(ask, texts))
    """)
    reject_request(api, 2)
    run_cell("labels = ask_all('abc')")
    assert kernel.evaluate("labels") == "A?C"
    reject_request(api, None)
    assert run_cell("labels = ask_all('abc') + '!'")[0] == "b"
    assert kernel.evaluate("labels") == "ABC!"


def test_placeholder_for_a_lost_connection_is_not_cached(run_cell, kernel, api):
    def drop_connection(_):
        raise ConnectionResetError

    kernel.run("""
        def ask(text):
            try:
                return label_api.request_label(url, text)
            except OSError:
                return "?"
    """)
    api.before_reply = drop_connection
    run_cell("label = ask('a')")
    reject_request(api, None)
    assert (run_cell("label = ask('a') + '!'")[0], kernel.evaluate("label")) == ("a", "A!")


def test_first_of_two_requests_survives_the_failure_of_the_second(run_cell, kernel, api):
    kernel.run("""
        def ask(text):
            return client.post(text, cast_to=str) + client.post(text.upper(), cast_to=str)
    """)
    reject_request(api, 4)
    assert run_cell("labels = list(map(ask, 'ab'))")[0] == "aAbB"
    reject_request(api, None)
    assert run_cell("labels = list(map(ask, 'ab'))")[0] == "B"
    assert kernel.evaluate("labels") == ["AA", "BB"]


def test_result_that_keeps_failing_the_cell_is_requested_again(run_cell, kernel, api):
    kernel.run("""
        def submit_job():
            return label_api.request_label(url, "s")
        def read_status():
            return httpx.get(f"{url}/p", trust_env=False).status_code
        def is_ready():
            return read_status() == 200
    """)
    source = "assert submit_job() and (is_ready() or is_ready())"
    api.before_reply = lambda _: HTTPStatus.ACCEPTED
    assert run_cell(source)[0] == "spp"
    requests, text = run_cell(source)
    assert (requests, "`is_ready`, so the next run repeats that call" in text) == ("", True)
    api.before_reply = lambda number: number == 1 and HTTPStatus.ACCEPTED
    requests, text = run_cell(source)
    assert (requests, "saved" in text) == ("pp", True)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ("cost = 0.02", "`cost` changed"),
        ("def ask(text):\n    return nbcheckpoint.spend(cost) or text", "its code changed"),
    ],
)
def test_repetition_of_paid_calls_is_explained(run_cell, kernel, edit, cause):
    kernel.run("""
        import nbcheckpoint
        cost = 0.01
        def ask(text):
            nbcheckpoint.spend(cost)
            return text
    """)
    assert "repeated" not in run_cell("labels = list(map(ask, 'ab'))")[1]
    assert "repeated" not in run_cell("labels = list(map(ask, 'abac'))")[1]
    kernel.run(edit)
    text = run_cell("labels = list(map(ask, 'ab'))")[1]
    assert f"paid calls of `ask` are repeated, because {cause}" in text
