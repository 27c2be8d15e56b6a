"""Eight kernels save, hit and clean one store at once."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import chain

from tests.faults import cells
from tests.faults.environment import HIT, RUN
from tests.faults.scenario_runner import IS_THOROUGH

KERNEL_COUNT = 8
ROUND_COUNT = 100 if IS_THOROUGH else 4


def run_workload(kernel, number):
    """Use the shared cell `result`, a shared step, and an own cell whose newest version must hit."""
    rng = random.Random(number)
    replies = []
    for n in range(ROUND_COUNT):
        replies.append(kernel.check_result(n, RUN, name=f"own{number}"))
        replies.append(kernel.check_result(rng.randrange(3), options=rng.choice(["", "--force"])))
        replies.append(kernel.check_step_call(rng.choice([1, 2, 3, 33_000])))
        kernel.run(
            f"%checkpoints clean --max-size 1kB --notebook {rng.randrange(KERNEL_COUNT)}.ipynb"
        )
        replies.append(kernel.check_result(n, HIT, name=f"own{number}"))
    assert kernel.wait_until_durable()
    return replies


def test_concurrent_kernels_share_one_store_without_errors(environment):
    with ExitStack() as stack, ThreadPoolExecutor(KERNEL_COUNT) as executor:
        kernels = [
            stack.enter_context(environment.start_kernel(notebook=n)) for n in range(KERNEL_COUNT)
        ]
        for kernel in kernels:  # `--notebook` accepts only notebooks that have used the store.
            kernel.run(cells.STEP_CELL)
            kernel.check_step_call(1)
        replies = [*chain.from_iterable(executor.map(run_workload, kernels, range(KERNEL_COUNT)))]
    for message in (
        "not saved",
        "no checkpoint (",
        "not flushed",
        "could not",
        "damaged",
        "corrupt",
    ):
        assert not [reply.text for reply in replies if message in reply.text]
    assert len([*environment.root.rglob("own*/*/manifest.json")]) < KERNEL_COUNT * ROUND_COUNT, (
        "none was cleaned"
    )
    with environment.start_kernel(notebook=0) as kernel:
        for number in range(KERNEL_COUNT):
            kernel.check_result(ROUND_COUNT - 1, HIT, name=f"own{number}")
        kernel.run("%checkpoints check")
