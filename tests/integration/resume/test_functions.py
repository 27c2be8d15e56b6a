"""Resuming inside coroutines, local modules and steps, in real kernels that are killed."""

COROUTINES = """
    import asyncio
    async def fetch(page):
        for row in range(2):
            await asyncio.sleep(0)
            work(f"{page}.{row}")
        return page
    async def crawl():
        return [await fetch(page) for page in range(2)]
"""
CHAIN_MODULE = """
import random
from probe import work
class Chain:
    def __init__(self):
        self.rng, self.position = random.Random(0), 0
    def sample(self, count):
        draws = []
        while len(draws) < count:
            work(len(draws))
            self.position += self.rng.randrange(100)
            draws.append(self.position)
        return draws
"""
STEP = """
    import nbcheckpoint
    @nbcheckpoint.step
    def append_squares(squares, count):
        for n in {}:
            work(n)
            print("square", n)
            squares.append(n * n)
        return squares
    numbers = []
"""
STEP_CALL = "result = append_squares(numbers, 4)"
CELL_WITH_INTERVAL = f"%%checkpoint squares --every 1\n{STEP_CALL}"


def test_coroutine_resumes_and_its_value_is_displayed(nb):
    cell = "%%checkpoint crawl --every 1\nawait crawl()"
    nb.run(COROUTINES)
    nb.crash_at("1.1", cell)
    nb.run(COROUTINES)
    result = nb.run(cell)
    assert result.work == ["1.1"]
    assert "in crawl > fetch" in result.text
    assert "[0, 1]" in result.text
    assert "[0, 1]" in nb.run(cell).text


def test_method_of_a_local_module_resumes(nb):
    (nb.directory / "chain.py").write_text(CHAIN_MODULE)
    setup = "from chain import Chain\nchain = Chain()"
    cell = "%%checkpoint chain --every 1\ndraws = chain.sample(4)"
    nb.run(setup)
    expected = nb.evaluate("(chain.sample(4), chain.position)")
    nb.run(setup)
    nb.crash_at(2, cell)
    nb.run(setup)
    assert nb.run(cell).work == ["2", "3"]
    assert nb.evaluate("(draws, chain.position)") == expected


def test_step_resumes_and_then_hits_with_all_its_effects(nb):
    setup = STEP.format("range(count)")
    nb.run(setup)
    nb.crash_at(2, CELL_WITH_INTERVAL)
    for expected_work in (["2", "3"], []):
        nb.run(setup)
        result = nb.run(STEP_CALL)
        assert result.work == expected_work
        assert result.text.count("square ") == 4
        assert nb.evaluate("result is numbers and numbers") == [0, 1, 4, 9]
    assert not list(nb.directory.rglob("resume.json"))


def test_step_starts_again_if_its_items_differ(nb):
    setup = STEP.format("(n + count_calls('shift') for n in range(count))")
    nb.run("from probe import count_calls")
    nb.run(setup)
    nb.crash_at(2, CELL_WITH_INTERVAL)
    nb.run("from probe import count_calls\nwork('shift')")
    nb.run(setup)
    assert "yields other items now" in nb.run(STEP_CALL).text
    assert nb.evaluate("numbers") == [1, 4, 9, 16]
