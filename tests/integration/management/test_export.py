"""`export` writes files that open without nbcheckpoint."""

import subprocess
import sys

from kernel_pair import make_cell

CELL = """
class Label:
    def text(self): return helper()
X = np.arange(600_000, dtype='f4').reshape(-1, 3)
x = X[:, 0]
table = pd.DataFrame({'a': x, 'b': 'é'})
label, config, lazy = Label(), {'rate': 0.5, 'key': api_key}, (n for n in 'a')
rate = 0.5
"""
READER_SCRIPT = """
import sys; sys.modules['nbcheckpoint'] = None
import json, joblib, zarr
assert zarr.open('X.zarr')[-1].tolist() == [599997, 599998, 599999]
assert zarr.open('x-2.zarr')[1] == 3 and json.load(open('rate.json')) == 0.5
assert joblib.load('table.joblib').iloc[1].tolist() == [3, 'é']
assert joblib.load('label.joblib').text() == '2.0'
"""


def test_export_from_the_magic_and_the_shell(nb):
    nb.run(
        "import math, numpy as np, pandas as pd\napi_key = 'sk-' + 'x7' * 12\ndef helper(): return str(math.sqrt(4))"
    )
    nb.run(make_cell(CELL, "my fit"))
    output = nb.run('%checkpoints export my fit "out é"').text
    assert "X.zarr" in output and "left out `lazy`" in output
    output_directory = nb.directory / "out é"
    subprocess.run([sys.executable, "-c", READER_SCRIPT], cwd=output_directory, check=True)
    assert not any(
        b"x7x7" in path.read_bytes() for path in output_directory.iterdir() if path.is_file()
    )
    (output_directory / "rate.json").write_text("user data")
    assert "already" in nb.run_cli("export", "my fit", "out é").stderr
    assert (output_directory / "rate.json").read_text() == "user data"
    nb.env["HOME"] = str(output_directory)
    assert "someone else signed" in nb.run_cli("export", "my fit", "other").stderr
    assert not (nb.directory / "other").exists()
