"""An inferred secret is stored encrypted, and no value is lost because of one."""

import pickle

import numpy as np
import pytest

from nbcheckpoint.cache.load import CheckpointLoader
from nbcheckpoint.cache.save import save_values
from nbcheckpoint.errors import MissingKeyError
from nbcheckpoint.serialization.secrets import SecretRegistry, decrypt_secrets
from nbcheckpoint.storage.manifest import CheckpointKind

SECRET = "Zq81kkPz" + "0aa7Yt55mmQ1"


def assert_not_stored(notebook):
    paths = [path for path in notebook.store.root.rglob("*") if path.is_file()]
    stored = b"".join(path.read_bytes() for path in paths)
    assert stored
    assert SECRET[:12].encode() not in stored
    assert SECRET[:12].encode("utf-32-le") not in stored


def load_values(notebook, checkpoint):
    notebook.restart()
    resolver = notebook.context.create_resolver()
    return CheckpointLoader(notebook.context).load_state(checkpoint, resolver).values


@pytest.mark.parametrize(
    "expression",
    [
        "dict(config)",
        "['x' * 200_000, 'é' + key, bytearray(key.encode()), key[:10], np.nan]",
        "np.array([key, 'other'])",
        "np.array([key] * 9000)",
        "np.array([key.encode()] * 9000)",
    ],
)
def test_value_is_restored_exactly_without_the_live_secret(notebook, expression):
    notebook.execute(f"import numpy as np; config = {{'api_key': {SECRET!r}}}")
    checkpoint = notebook.save(f"key = config['api_key']; y = {expression}")
    expected = notebook.variables["y"]
    assert not checkpoint.manifest.uncacheable_reason
    assert_not_stored(notebook)
    np.testing.assert_equal(load_values(notebook, checkpoint)["y"], expected)


def test_save_encrypts_a_secret_from_another_variable(notebook):
    notebook.execute(f"API_KEY_PROD = {SECRET!r}")
    saved = save_values(notebook.context, "values", {"y": [SECRET]}, CheckpointKind.VALUES)
    assert not saved.unsaved
    assert_not_stored(notebook)


def test_hexadecimal_input_that_is_named_key_is_encrypted(notebook):
    key = "7f3c9a1b" * 4
    notebook.execute(f"key = {key!r}")
    checkpoint = notebook.save("y = ['?appid=' + key]")
    paths = [path for path in notebook.store.root.rglob("*") if path.is_file()]
    assert not [path for path in paths if key.encode() in path.read_bytes()]
    assert load_values(notebook, checkpoint)["y"] == [f"?appid={key}"]


def test_input_that_was_copied_from_a_credential_field_is_encrypted(notebook):
    notebook.execute(f"config = {{'WEATHER_API_KEY': {SECRET!r}}}; k = config['WEATHER_API_KEY']")
    checkpoint = notebook.save("y = ['?appid=' + k]")
    assert_not_stored(notebook)
    assert load_values(notebook, checkpoint)["y"] == [f"?appid={SECRET}"]


def test_secret_in_the_environment_is_encrypted(notebook, monkeypatch):
    monkeypatch.setenv("API_KEY_PROD", SECRET)
    checkpoint = notebook.save("import os; y = [os.environ['API_KEY_PROD']]")
    assert_not_stored(notebook)
    assert load_values(notebook, checkpoint)["y"] == [SECRET]


def test_other_values_load_without_the_key(notebook, monkeypatch):
    monkeypatch.setenv("NBCHECKPOINT_SECRET", "first")
    checkpoint = notebook.save(f"config = {{'api_key': {SECRET!r}, 'rate': 2}}")
    checkpoint.authenticate()
    monkeypatch.setenv("NBCHECKPOINT_SECRET", "second")
    expected = {"config": {"api_key": "*" * len(SECRET), "rate": 2}}
    with pytest.warns(UserWarning, match="another user's key"):
        assert load_values(notebook, checkpoint) == expected
    assert pickle.loads(checkpoint.read_file("values.joblib")) == expected


def test_live_secret_replaces_a_missing_key(notebook, monkeypatch):
    monkeypatch.setenv("NBCHECKPOINT_SECRET", "first")
    hidden = f"api_key='{SecretRegistry({}).encrypt_text(SECRET)}'"
    monkeypatch.setenv("NBCHECKPOINT_SECRET", "second")
    with pytest.raises(MissingKeyError):
        SecretRegistry({}).reveal_secrets(hidden)
    assert SecretRegistry({}).reveal_secrets(hidden, [SECRET]) == f"api_key='{SECRET}'"


def test_truncated_secret_in_an_output_is_encrypted(notebook):
    outputs = [f"api_key='{SECRET}'", f"{SECRET[:15]}...", "A" * 20_000]
    secrets = SecretRegistry({})
    secrets.infer_from_json(outputs)
    hidden = secrets.hide_in_json(outputs, redact=True)
    assert SECRET[:12] not in "".join(hidden)
    assert list(map(decrypt_secrets, hidden)) == outputs


@pytest.mark.parametrize(
    "assignment",
    [
        "k = API_KEY",
        "k = [1, {'a': token}]",
        "k: str = module.API_KEY",
        "k = config['password'].strip()",
        "k = None or config.get('password')",
        "k = fetch_access_token()",
    ],
)
def test_copy_is_encrypted_after_its_source_is_deleted(notebook, assignment):
    notebook.execute(
        f"API_KEY = token = {SECRET!r}; config = dict(password=token)\n"
        "fetch_access_token = lambda: token; module = type('Module', (), dict(API_KEY=token))\n"
        f"{assignment}\ndel API_KEY, token, config, module"
    )
    notebook.variables["_ih"] = ["", "key = (", assignment]
    expected = [notebook.variables["k"]]
    checkpoint = notebook.save("y = [k]")
    assert_not_stored(notebook)
    assert load_values(notebook, checkpoint)["y"] == expected


def test_result_of_a_call_with_a_credential_is_not_encrypted(notebook):
    notebook.execute(f"k = {SECRET!r}")
    notebook.variables["_ih"] = ["k = create_job(api_key=API_KEY)"]
    notebook.save("y = [k]")
    assert not notebook.secrets.inferred_secrets


def test_item_that_was_copied_from_a_credential_field_is_encrypted(notebook):
    notebook.execute(f"config = {{'api_key': {SECRET!r}}}; items = list(config.values())")
    checkpoint = notebook.save("y = items + [1]")
    assert_not_stored(notebook)
    assert load_values(notebook, checkpoint)["y"] == [SECRET, 1]
