"""Secrets that a step returns or a magic assigns, in an in-process shell."""

import os

from nbcheckpoint.storage import flushing

SECRET = "Zq81kkPz" + "0aa7Yt55"


def read_store(directory):
    flushing.wait_until_flushed()
    return b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())


def test_result_of_a_step_named_like_a_credential_is_encrypted(shell, run_cell, tmp_path):
    run_cell(f"""import nbcheckpoint
@nbcheckpoint.step
def get_access_token(index): return {SECRET[::-1]!r}[::-1] + str(index)""")
    for _ in range(2):
        run_cell("values = [get_access_token(index) for index in range(3)]")
        assert shell.user_ns["values"] == [f"{SECRET}{index}" for index in range(3)]
    assert run_cell("print(get_access_token.is_cached(2))") == "True\n"
    assert SECRET.encode() not in read_store(tmp_path)


def test_cell_that_sets_a_secret_with_the_env_magic_hits(run_cell, monkeypatch, tmp_path):
    monkeypatch.setenv("SERVICE_API_KEY", "")
    for expected in ("saved x", "restored x"):
        del os.environ["SERVICE_API_KEY"]
        assert expected in run_cell(f"%%checkpoint c\n%env SERVICE_API_KEY={SECRET}\nx = 1")
        assert os.environ["SERVICE_API_KEY"] == SECRET
    assert SECRET.encode() not in read_store(tmp_path)
