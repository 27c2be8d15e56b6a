"""A secret that is only inferred is stored encrypted, and its cell still hits."""

import pytest
from kernel_pair import RerunCase, make_cell
from live_files import read_files

SECRET = "Wm47ttRx" + "9bb3Kd21nnV8"
TOKEN = "hf_" + SECRET * 2
WRITE_CONFIG = f"""Path('config.json').write_text('{{"api_key": "{SECRET}"}}')"""

CASES = {
    "in a file": RerunCase(
        "import json", "y = json.load(open('config.json'))", "y", file_setup=WRITE_CONFIG
    ),
    "keyword argument": RerunCase(
        "def call(**options): return 1", f"y = call(api_key='{SECRET}')", "y"
    ),
    "attribute": RerunCase(
        "class Client:\n    def __init__(self, value): self.password = value",
        f"y = Client('{SECRET}')",
        "y.password",
    ),
    "header of an input": RerunCase(
        f"headers = {{'X-Api-Key': '{SECRET}'}}", "headers['n'] = 1; print(headers)", "headers"
    ),
    "qualified name": RerunCase(
        f"import os; API_KEY_PROD = '{SECRET}'", "os.environ['X'] = API_KEY_PROD", "os.environ['X']"
    ),
    "default of a function": RerunCase(
        f"def call(api_key='{SECRET}'): return api_key", "y = [call]", "y[0]()"
    ),
    "late record": RerunCase(
        f"text = '{SECRET[::-1]}'",
        "y = [{'n': n} for n in range(9000)] + [{'password': text[::-1] + c} for c in 'ab']",
        "y[-2:]",
    ),
    "column": RerunCase(
        f"import pandas as pd; text = '{SECRET[::-1]}'",
        "y = pd.DataFrame({'api_key': [text[::-1] + str(n) for n in range(20000)]}); print(y)",
        "y.api_key[::999].tolist()",
    ),
    "token in a frame": RerunCase(
        "import pandas as pd", f"y = pd.DataFrame({{'a': ['{TOKEN}'] * 9000}})", "y.a[8999]"
    ),
}


def assert_not_stored(directory):
    for path, data in read_files(directory / ".nbcheckpoint").items():
        assert SECRET[:12].encode() not in data, path


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_cell_hits_and_its_secret_is_not_stored(kernels, case):
    kernels.assert_hits(case)
    assert_not_stored(kernels.directory)


def test_hit_shows_the_original_output(kernels):
    kernels.assert_hits(RerunCase("", f"print('{TOKEN}')", "1", reason=TOKEN))
    assert_not_stored(kernels.directory)


def test_snapshot_is_resumed_and_its_secret_is_not_stored(kernels):
    body = (
        f"c = dict(password='{SECRET}'); y = []\nfor n in range(3): work(n); y += [c['password']]"
    )
    for kernel in (kernels.first, kernels.second):
        kernels.reset(kernel, kernels.directory)
    kernels.first.try_run(make_cell(body, "paused-secret --pause-after 2"))
    assert_not_stored(kernels.directory)
    assert kernels.second.run(make_cell(body, "paused-secret")).work == ["2"]
    assert kernels.second.evaluate("y") == [SECRET] * 3


def test_secrets_in_results_of_a_step_are_not_stored(kernels):
    setup = f"""
        import nbcheckpoint
        config = {{'api_key': '{SECRET}'}}
        def select(n, options):
            return [0, 0, [config['api_key']], (options['password'],), 'hf_' + config['api_key'][::-1] * 2][n]
        @nbcheckpoint.step
        def select_secret(n, options): return select(n, options)
    """
    calls = "[{}(n, dict(password=config['api_key'][:-1] + str(n))) for n in range(5)]"
    for kernel in (kernels.first, kernels.second):
        kernels.reset(kernel, kernels.directory)
        kernel.run(setup)
        expected = kernel.evaluate(calls.format("select"))
        assert kernel.evaluate(calls.format("select_secret")) == expected
    assert_not_stored(kernels.directory)
    stored = b"".join(read_files(kernels.directory / ".nbcheckpoint").values())
    assert SECRET[::-1].encode() not in stored
