"""The calls of a cell across its versions, its commands, its worker processes and compilers."""

import json
from http import HTTPStatus

import pytest
from notebook_driver import Notebook
from waiting import wait_until

from nbcheckpoint.management.listing import describe_row
from nbcheckpoint.storage.catalog import list_rows
from nbcheckpoint.storage.store import Store


@pytest.fixture
def run_labels(kernel, api, name):
    """Return a function that labels `texts` in a cell, and returns its requests and its output."""
    kernel.run(f"""
        import label_api
        prefix = ""
        def ask(text):
            return label_api.request_label({api.url!r}, prefix + text)
    """)

    def run_cell(texts, options=""):
        kernel.run(f"texts = {texts!r}")
        result = kernel.try_run(f"%%checkpoint {name} {options}\nlabels = list(map(ask, texts))")
        return "".join(api.take_texts()), result.text

    return run_cell


def describe_rows(kernel):
    return {row.name: describe_row(row) for row in list_rows(Store.for_directory(kernel.directory))}


def test_later_version_requests_only_its_new_items(run_labels, kernel, name):
    assert run_labels("abc")[0] == "abc"
    requests, text = run_labels("abcde")
    assert (requests, "reusing 3 calls; ran because `texts` changed" in text) == ("de", True)
    assert describe_rows(kernel)[f"{name}/calls"]["calls"] == 2 * 5  # of two nested functions
    assert run_labels("abcde", "--force")[0] == "abcde"
    assert run_labels("abcde", "--force")[0] == "abcde"
    kernel.run(f"del labels\n%checkpoints restore {name}")
    assert kernel.evaluate("labels") == list("ABCDE")


def test_failed_run_keeps_its_calls_until_it_is_invalidated(run_labels, kernel, api, name):
    api.before_reply = lambda number: number == 3 and HTTPStatus.TOO_MANY_REQUESTS
    requests, text = run_labels("abc")
    assert (requests, "run it again to reuse 2 finished calls" in text) == ("abc", True)
    api.before_reply = lambda _: HTTPStatus.TOO_MANY_REQUESTS
    assert run_labels("abc")[0] == "c"
    kernel.run(f"%checkpoints invalidate {name}")
    assert run_labels("abc")[0] == "a"


@pytest.mark.parametrize("command", ["invalidate {name}", "invalidate {id}", "clean {name}"])
def test_command_covers_the_calls(run_labels, kernel, name, command):
    run_labels("ab")
    kernel.run("%checkpoints " + command.format(name=name, id=describe_rows(kernel)[name]["id"]))
    assert run_labels("ab")[0] == "ab"


def test_invalidation_is_the_reason_for_the_next_run(run_labels, kernel, name):
    run_labels("ab")
    kernel.run(f"%checkpoints invalidate {name}")
    assert "running, because it was invalidated" in run_labels("ab")[1]


def test_retention_removes_the_calls_that_no_kept_version_used(run_labels, kernel, name):
    run_labels("ab")
    kernel.run("prefix = 'x'")
    run_labels("ab")
    run_labels("abc")
    assert describe_rows(kernel)[f"{name}/calls"]["calls"] == 2 * 5
    kernel.run(f"%checkpoints clean {name} --older-than 0s")
    rows = describe_rows(kernel)
    assert (rows[name]["version_count"], rows[f"{name}/calls"]["calls"]) == (1, 2 * 3)
    assert run_labels("abcd")[0] == "xd"


def test_running_row_counts_the_calls(run_labels, kernel, api, name):
    def get_counts():
        position = describe_rows(kernel).get(name, {}).get("position") or {}
        return position.get("calls"), position.get("reused")

    def read_row_during_last_request(number):
        if number == 2:
            wait_until(lambda: get_counts() == (3, 2))
            seen_counts.append(get_counts())

    seen_counts = []
    run_labels("ab")
    api.before_reply = read_row_during_last_request
    run_labels("abcd")
    assert seen_counts == [(3, 2)]


def test_result_of_the_only_call_is_stored_once(kernel, name):
    kernel.run(
        "import random\ndef load():\n    work(seconds=0.1)\n    return random.randbytes(10**6)"
    )
    kernel.run(f"%%checkpoint {name}\ndata = load()\nprint(len(data))")
    # A snapshot after the call is removed only when the result has been flushed.
    kernel.run("from nbcheckpoint.storage import flushing\nflushing.wait_until_flushed()")
    series = (kernel.directory / ".nbcheckpoint").glob(f"**/{name}-*")
    sizes = [path.stat().st_size for directory in series for path in directory.rglob("*.*")]
    assert 10**6 < sum(sizes) < 1.5 * 10**6


def test_loop_in_a_function_resumes_and_its_calls_are_reused(kernel, name):
    setup = """
        def measure(index):
            work(index, 0.02)
            return index * index
        def measure_all(count):
            results = []
            for index in range(count):
                results.append(measure(index))
            return results
    """
    kernel.run(setup)
    cell = f"%%checkpoint {name} --every 1\nsquares = measure_all(4)"
    kernel.crash_at(3, cell)
    kernel.run(setup)
    result = kernel.run(cell)
    assert (result.work, "resumed at" in result.text) == (["3"], True)
    assert kernel.run(cell.replace("(4)", "(5)")).work == ["4"]
    assert kernel.evaluate("squares") == [0, 1, 4, 9, 16]


def test_file_that_a_reused_call_read_in_a_worker_is_an_input(kernel, name):
    path = kernel.directory / "offset.json"
    path.write_text("1")
    (kernel.directory / "offsets.py").write_text(
        "import json, pathlib, nbcheckpoint\n"
        "def shift(x):\n"
        "    nbcheckpoint.spend(0.01)\n"
        "    return x + json.loads(pathlib.Path('offset' + '.json'.lower()).read_text())\n"
    )
    kernel.run("import multiprocessing, offsets")
    cell = (
        f"%%checkpoint {name}\nwith multiprocessing.get_context('fork').Pool(1) as pool:\n"
        "    shifted = pool.map(offsets.shift, range({count}))"
    )
    kernel.run(cell.format(count=3))
    assert "reusing 2 calls" in kernel.run(cell.format(count=2)).text
    path.write_text(json.dumps(10))
    kernel.run(cell.format(count=2))
    assert kernel.evaluate("shifted") == [10, 11]


def test_torch_compile_and_autograd_see_the_own_functions(kernel, name):
    kernel.run("""
        import torch
        graph_sizes = []
        def record_graph(graph, _):
            graph_sizes.append(len(graph.graph.nodes))
            return graph
        def activate(x):
            return torch.relu(x)
        def forward(x):
            return activate(x).sum()
        def compute_loss(x):
            work(seconds=0.1)
            return forward(x)
    """)
    cell = f"""%%checkpoint {name}
weights = torch.ones(2, requires_grad=True)
compute_loss(weights).backward()
total = torch.compile(forward, backend=record_graph, fullgraph=True)(torch.ones(2)).item()
"""
    kernel.run(cell)
    assert kernel.run(cell + "done = True").work == ["ran"]
    assert kernel.evaluate("(total, weights.grad.tolist(), graph_sizes)") == (2, [1, 1], [4])


def test_function_that_jax_traces_is_left_alone(kernel, name):
    kernel.run("import jax\ndef scale(x):\n    work(seconds=0.1)\n    return 3 * x")
    cell = f"%%checkpoint {name}\nvalues = [float(f(scale)(2.0)) for f in (jax.jit, jax.grad)]"
    result = kernel.run(cell)
    assert (result.work, "not cached" in result.text) == (["ran", "ran"], False)
    assert kernel.evaluate("values") == [6, 3]


def test_cell_that_calls_no_function_does_not_import_the_engine(kernel, name):
    list_modules = "sorted(m for m in __import__('sys').modules if 'nbcheckpoint.{}' in m)"
    kernel.start()
    assert kernel.evaluate(list_modules.format("calls")) == []
    kernel.run(f"%%checkpoint {name}\ntotal = sum(range(10))")
    assert kernel.evaluate(list_modules.format("steps")) == []


def test_invalidating_a_cell_leaves_it_and_its_calls_valid_for_a_copy(nb, tmp_path):
    setup = """
        import nbcheckpoint, secrets
        def ask(number):
            nbcheckpoint.spend(0.01)
            return secrets.token_hex(8)
        @nbcheckpoint.step
        def fetch():
            return secrets.token_hex(8)
    """
    cell = "%%checkpoint answer\nanswer = ask(1), fetch(), secrets.token_hex(8)"

    def get_answer(notebook):
        notebook.run(cell)
        return notebook.evaluate("answer")

    copy = Notebook(nb.directory, tmp_path / "home", "copy.ipynb")
    try:
        copy.start()
        for notebook in (nb, copy):
            notebook.run(setup)
        answer = get_answer(nb)
        assert get_answer(copy) == answer
        nb.run("%checkpoints invalidate fetch")
        assert get_answer(copy) == answer
        assert get_answer(nb)[1] != answer[1]
        nb.run("%checkpoints invalidate --all\n%checkpoints clean --max-size 0")
        assert get_answer(copy) == answer
        assert set(get_answer(nb)).isdisjoint(answer)
    finally:
        copy.kill()
