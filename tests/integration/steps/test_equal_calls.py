"""Numbering of equal nondeterministic calls across cells, resumes and worker processes."""

DRAW_STEP = """
    import nbcheckpoint, random
    @nbcheckpoint.step
    def draw(n): return work("draw") or random.random()
"""


def test_numbering_continues_after_a_resume_and_restarts_with_a_cell(kernels):
    directory = kernels.create_directory()
    cell = "%%checkpoint samples {}\nsamples = []\nfor _ in range(6):\n    samples.append(draw(1))"
    for kernel in (kernels.first, kernels.second):
        kernels.reset(kernel, directory)
        kernel.run(DRAW_STEP)
    assert kernels.first.try_run(cell.format("--pause-after 3")).work == ["draw"] * 3
    assert kernels.second.run(cell.format("")).work == ["draw"] * 3
    samples = kernels.second.evaluate("samples")
    assert len(set(samples)) == 6
    nested_cell = "y = [draw(1)]\nget_ipython().run_cell('y.append(draw(1))')\ny.append(draw(1))"
    assert kernels.second.run(nested_cell).work == []
    assert kernels.second.evaluate("y") == samples[:3]


def test_workers_share_one_numbering(script):
    pool = """
        import multiprocessing
        with multiprocessing.get_context("fork").Pool(2) as pool:
            y = sorted(pool.map(draw, [1] * 12, chunksize=1))
    """
    first, second = script(DRAW_STEP, pool), script(DRAW_STEP, pool)
    assert (len(set(first.y)), second.work, second.y) == (12, [], first.y)


def test_equal_requests_are_separate_calls(script):
    code = """
        import socket
        server = socket.create_server(("127.0.0.1", 0))
        @step(ignore="server")
        def request(): return work() or socket.create_connection(server.getsockname()).close()
        request(), request()
    """
    assert (script(code).work, script(code).work) == (["ran", "ran"], [])


def test_samples_from_the_generator_of_polars_are_separate_calls(script):
    code = """
        import polars as pl
        @step
        def resample(seed): return pl.int_range(10**5, eager=True).sample(9, seed=seed).to_list()
        y = [len({tuple(resample(seed)) for _ in range(3)}) for seed in (None, 1)]
    """
    assert script(code).y == [3, 1]
