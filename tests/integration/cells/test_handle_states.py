"""A hit repeats a change to a pool or a progress bar. Any other change of a handle runs."""

import pytest
from kernel_pair import RerunCase, vary_setup

IMPORTS = """
import multiprocessing, multiprocessing.pool, os, threading, tqdm, weakref
from concurrent.futures import ThreadPoolExecutor
"""
UPDATING_LOOP = "in range(3):\n    bar.update()"
REPEATED_CHANGES = {
    "executor": ("ThreadPoolExecutor()", "with handle: handle.submit(int)", "handle._shutdown"),
    "pool": ("multiprocessing.pool.ThreadPool(1)", "handle.close()", "handle._state"),
    "bar": (
        "tqdm.tqdm(total=6)",
        "handle.update(2); handle.set_description('a')",
        "(handle.n, handle.desc, handle.close())",
    ),
    "event": ("threading.Event()", "handle.set()", "handle.is_set()"),
    "released lock": ("threading.Lock()", "with handle: y = 1", "handle.locked()"),
}
UNREPEATED_CHANGES = {
    "lock": ("threading.RLock()", "handle[0].acquire()", "handle[0].locked()"),
    "semaphore": ("threading.Semaphore(2)", "handle[0].acquire()", "handle[0]._value"),
    "finalizer": ("weakref.finalize(os, int)", "handle[0]()", "handle[0].alive"),
    "pipe": ("*multiprocessing.Pipe()", "handle[0].send(1)", "handle[1].poll()"),
    "pipe as a file": (
        "*map(open, os.pipe(), ['rb', 'wb'])",
        "handle[1].write(b'a'); handle[1].flush()",
        "(handle[1].close(), handle[0].read())",
    ),
    "new lock": ("", "lock = threading.Lock(); lock.acquire()", "lock.locked()"),
    "new finalizer": (
        "{0}",
        "_ = weakref.finalize(handle[0], handle.append, 1).alive",
        "(handle.pop() and None, handle)",
    ),
}


@pytest.mark.parametrize("name", REPEATED_CHANGES)
def test_hit_repeats_the_change(kernels, name):
    handle, body, expression = REPEATED_CHANGES[name]
    kernels.assert_hits(RerunCase(f"{IMPORTS}handle = {handle}", body, expression))


@pytest.mark.parametrize("name", UNREPEATED_CHANGES)
def test_change_that_a_hit_cannot_repeat_makes_the_cell_run(kernels, name):
    handles, body, expression = UNREPEATED_CHANGES[name]
    case = RerunCase(f"{IMPORTS}handle = [{handles}]", body, expression)
    kernels.assert_misses(case, same_value=True)
    assert "it will run each time" in kernels.first_result.text


def test_state_of_a_handle_is_an_input(kernels):
    setup = IMPORTS + "handles = {'a': multiprocessing.Semaphore(@@)}"
    kernels.assert_misses(vary_setup(setup, "y = handles['a'].get_value()", "`handles` changed"))


@pytest.mark.parametrize(
    ("loop", "is_restarted"), [(UPDATING_LOOP, False), (UPDATING_LOOP, True), ("in bar:", True)]
)
def test_progress_bar_is_right_after_a_resume_and_a_hit(kernels, is_restarted, loop):
    directory = kernels.create_directory()
    cell = (
        f"%%checkpoint {directory.name} --every 1\nfor index {loop}\n"
        "    work(index)\n    if index == 2 and sys.should_fail: raise ValueError\n"
    )
    for number, expected_work in enumerate([["0", "1", "2"], ["2"], []]):
        kernel = kernels.first
        if is_restarted or number != 1:
            kernels.reset(kernel, directory)
            kernel.run("import sys, tqdm; bar = tqdm.tqdm(range(3))")
        kernel.run(f"vars(sys)['should_fail'] = {not number}")
        assert kernel.try_run(cell).work == expected_work
        assert number == 0 or kernel.evaluate("bar.n") == 3
