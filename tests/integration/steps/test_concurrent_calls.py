"""Concurrent step calls from threads, asyncio tasks and processes."""

import pytest

READER_STEPS = """
    import asyncio, random, time
    from concurrent.futures import ThreadPoolExecutor
    random.seed({seed})
    def read(n):
        random.random()  # like the retry jitter of an HTTP client
        print("read", n) if n == 3 else None
        return open("in" + str(n)).read()
    @step
    def in_thread(n): return work(n, 0.02) or read(n)
    @step
    async def in_task(n):
        await asyncio.sleep(0.01)
        text = read(n)
        await asyncio.sleep(0.01)
        return work(n) or text
    async def gather_results(): return await asyncio.gather(*map(in_task, range(12)))
    def map_in_threads():
        results = []
        for text in ThreadPoolExecutor(4).map(in_thread, range(12)):
            with open("out", "w") as file: file.write(str(time.time()))
            results.append(text)
        return results
"""


@pytest.mark.parametrize("statement", ["y = map_in_threads()", "y = asyncio.run(gather_results())"])
def test_concurrent_calls_have_separate_inputs_and_outputs(script, statement):
    for n in range(12):
        script.write_file(f"in{n}", str(n))
    assert len(script(READER_STEPS.format(seed=0), statement).work) == 12
    script.write_file("in5", "new")
    result = script(READER_STEPS.format(seed=0), statement)
    assert (result.work, result.y[4:7], result.stdout.count("read")) == (
        ["5"],
        ["4", "new", "6"],
        1,
    )
    assert len(script(READER_STEPS.format(seed=1), statement).work) == 12


def test_mutation_by_a_concurrent_call_is_not_replayed(script):
    code = """
        import threading
        from concurrent.futures import ThreadPoolExecutor
        seen, barrier = [], threading.Barrier(4)
        @step(ignore="barrier")
        def record_item(n):
            barrier.wait(); seen.append(n); barrier.wait()
        list(ThreadPoolExecutor(4).map(record_item, range(4)))
        y = sorted(seen)
    """
    for _ in range(2):
        assert script(code, warns='ignore=["seen"]').y == [0, 1, 2, 3]


def test_concurrent_calls_may_mutate_their_own_arguments(script):
    code = """
        from concurrent.futures import ThreadPoolExecutor
        @step
        def label(record): record["label"] = work(record["n"], 0.02) or record["n"] * 2
        y = [{"n": n} for n in range(8)]
        list(ThreadPoolExecutor(4).map(label, y))
    """
    first, second = script(code), script(code)
    assert (second.work, second.y) == ([], first.y)


def test_calls_retried_by_tenacity_are_cached(script):
    code = """
        import asyncio, tenacity
        from concurrent.futures import ThreadPoolExecutor
        from probe import count_calls
        def flaky(label):
            work(label, 0.005)
            return 1 / (count_calls(label) - 1)
        @step
        @tenacity.retry
        def above(n): return flaky(f"above{n}")
        retried = tenacity.retry(flaky)
        @step
        def calling(n): return retried(f"calling{n}")
        @step
        @tenacity.retry
        async def awaited(n): return await asyncio.sleep(0.005) or flaky(f"awaited{n}")
        async def gather_results(): return await asyncio.gather(*map(awaited, range(4)))
        pool = ThreadPoolExecutor(4)
        y = above(9), *pool.map(above, range(4)), *pool.map(calling, range(4)), *asyncio.run(gather_results())
    """
    first, second = script(code), script(code)
    assert (len(first.work), second.work, second.y) == (26, [], (1,) * 13)


def test_coroutine_that_catches_its_cancellation_is_not_cached(script):
    result = script("""
        import asyncio
        @step
        async def fetch():
            try: await asyncio.sleep(0.05)
            except asyncio.CancelledError: return "partial"
            return "complete"
        @step
        async def handle_timeout():
            try:
                async with asyncio.timeout(0): await asyncio.sleep(1)
            except TimeoutError: return work()
        async def main():
            task = asyncio.create_task(fetch())
            await asyncio.sleep(0); task.cancel()
            return await task, await fetch(), await handle_timeout(), await handle_timeout()
        y = asyncio.run(main())
    """)
    assert (result.y[:2], result.work) == (("partial", "complete"), ["ran"])


def test_processes_share_cached_calls(script):
    code = "@step\ndef f(n): return work(n) or [n] * (n % 50)"
    processes = [
        script.start_script(code, f"[f(n) for n in range({offset}, 600, 3)]") for offset in range(3)
    ]
    assert [process.communicate()[1] for process in processes] == [""] * 3
    result = script(code, "y = all(f(n) == [n] * (n % 50) for n in range(600))")
    assert (result.work, result.y, script.list_rows()["f"]["calls"]) == ([], True, 600)


def test_parent_process_hits_on_calls_cached_by_its_children(script):
    result = script("""
        import multiprocessing, time
        @step
        def f(n): return work(n) or n
        f(0)
        with multiprocessing.get_context("fork").Pool(2) as pool: pool.map(f, range(6))
        time.sleep(0.2)
        y = [f(n) for n in range(6)]
    """)
    assert (sorted(result.work), result.y) == (list("012345"), list(range(6)))
