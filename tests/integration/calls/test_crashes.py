"""Each way to make requests is killed at a random moment, and repeats only those in flight."""

import os
import random
import signal
import threading

import pytest

TEXT_COUNT = 24
SETUP = """
    import asyncio, concurrent.futures, functools, label_api
    URL = {url!r}
    texts = [f"t{{index:02}}" for index in range({count})]
    def ask(text):
        return label_api.request_label(URL, text)
    async def ask_async(text, semaphore):
        async with semaphore:
            reader, writer = await asyncio.open_connection("127.0.0.1", int(URL.split(":")[2]))
            writer.write(f"GET /{{text}} HTTP/1.0\\r\\n\\r\\n".encode())
            response = await reader.read()
            writer.close()
            return response.decode().split()[-1]
"""
FRAME = "import pandas as pd; df = pd.DataFrame({'text': texts, 'key': texts})"
# Each value is further setup code, the cell, and the number of requests that can be in flight.
STYLES = {
    "loop": ("", "labels = []\nfor text in texts:\n    labels.append(ask(text))", 1),
    "apply": (FRAME, "labels = df.text.apply(ask).tolist()", 1),
    "progress_apply": (
        f"{FRAME}; from tqdm import tqdm; tqdm.pandas()",
        "labels = df.progress_apply(lambda row: ask(row['text']), axis=1).tolist()",
        1,
    ),
    "groupby_apply": (
        FRAME,
        "labels = df.groupby('key').apply(lambda group: ask(group.text.iloc[0])).tolist()",
        1,
    ),
    "thread_pool": (
        "",
        "with concurrent.futures.ThreadPoolExecutor(3) as pool:\n"
        "    labels = list(pool.map(ask, texts))",
        3,
    ),
    "as_completed": (
        "",
        "labels = []\n"
        "with concurrent.futures.ThreadPoolExecutor(3) as pool:\n"
        "    for future in concurrent.futures.as_completed([pool.submit(ask, t) for t in texts]):\n"
        "        labels.append(future.result())\n"
        "labels.sort()",
        3,
    ),
    "gather": (
        "",
        "semaphore = asyncio.Semaphore(3)\n"
        "labels = await asyncio.gather(*(ask_async(text, semaphore) for text in texts))",
        3,
    ),
    "process_pool": (
        "",
        "with concurrent.futures.ProcessPoolExecutor(2) as pool:\n"
        "    labels = list(pool.map(functools.partial(label_api.request_label, URL), texts))",
        2,
    ),
    "joblib": (
        "from joblib import Parallel, delayed",
        "labels = Parallel(2)(delayed(ask)(text) for text in texts)",
        2,
    ),
    "optimiser": (
        "from scipy.optimize import brute",
        "def measure(point):\n"
        "    return -int(ask(texts[int(point)])[1:])\n"
        "_, _, _, scores = brute(\n"
        "    lambda x: measure(x[0]), [slice(0, len(texts), 1)], full_output=True, finish=None\n"
        ")\n"
        "labels = [f'T{-int(score):02}' for score in scores]",
        1,
    ),
}


@pytest.mark.parametrize("style", STYLES)
def test_kill_repeats_only_the_requests_in_flight(kernel, api, name, style):
    extra_setup, body, in_flight_count = STYLES[style]
    generator = random.Random(style)
    fatal_number = generator.randrange(TEXT_COUNT // 3, TEXT_COUNT - 4)
    process_group = kernel.evaluate("__import__('os').getpgid(0)")
    timer = threading.Timer(generator.uniform(0, 0.02), os.killpg, (process_group, signal.SIGKILL))
    assert process_group != os.getpgid(0)

    def kill_during_request(number):
        if number == fatal_number:
            timer.start()
        elif number == TEXT_COUNT:  # The cell must not finish first.
            timer.join()

    def run_setup():
        kernel.run(SETUP.format(url=api.url, count=TEXT_COUNT))
        kernel.run(extra_setup or "pass")

    run_setup()
    api.before_reply = kill_during_request
    assert kernel.try_run(f"%%checkpoint {name}\n{body}").died
    api.before_reply = lambda _: None
    kernel.start()
    run_setup()
    kernel.run(f"%%checkpoint {name}\n{body}")
    assert kernel.evaluate("labels") == [f"T{index:02}" for index in range(TEXT_COUNT)]
    assert len(api.texts) - TEXT_COUNT <= in_flight_count
