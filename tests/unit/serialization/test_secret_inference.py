"""Likely secrets are found by their names and formats, and ordinary data is not."""

import json
import pickle
from collections import namedtuple
from dataclasses import make_dataclass
from functools import partial
from types import SimpleNamespace

import pytest

from nbcheckpoint.serialization.secret_inference import (
    infer_pickle_secrets,
    infer_text_secrets,
    infer_variable_secrets,
)

SECRET = "Zq81kkPz" + "0aa7Yt55mmQ1"
PASSWORD = "hunter2" + "!x"
TOKENS = [
    *(prefix + SECRET * 2 for prefix in ("sk-", "sk-proj-", "sk_live_", "hf_", "ghp_", "xoxb-")),
    "AKIA" + SECRET[:16].upper(),
    "AIza" + (SECRET * 2)[:35],
    ".".join(["eyJ" + SECRET] * 3),
]


@pytest.mark.parametrize(
    "variables",
    [
        {"API_KEY_PROD": SECRET},
        {"config": {"services": [{"auth": {"clientSecret": SECRET}}]}},
        {"client": SimpleNamespace(headers={"Authorization": f"Bearer {SECRET}"})},
        {"client": SimpleNamespace(_token=SECRET)},
        {"headers": [(b"X-Api-Key", SECRET.encode())]},
        {"login": namedtuple("Login", "user password")("me", SECRET)},
        {"api_keys": [SECRET]},
        {"nodes": {"password": SimpleNamespace(_val=SECRET, _parent=None)}},
        {"slotted": make_dataclass("Settings", ["secret_key"], slots=True)(SECRET)},
        {"code": f"get(url, auth=('me', '{SECRET}'))"},
        {"call": lambda text, api_key=SECRET: text},
        {"api_keys": {"production": SECRET}},
        {"PGPASSWORD": SECRET},
        {"closure": (lambda api_key: lambda: api_key)(SECRET)},
        {"bound": partial(lambda api_key, text: text, SECRET)},
        {"arguments": ["mysql", "--user", "me", "--db-password", SECRET]},
        {"pairs": [["password", SECRET]]},
        {"records": [{"name": "DB_PASSWORD", "value": SECRET}]},
        {"params": {"key": SECRET}},
        {"url": f"https://example.org/?q=1&access_token={SECRET}&n=2"},
        {"responses": [{"n": n, "api_key": SECRET} for n in range(5000)]},
    ],
    ids=lambda variables: next(iter(variables)),
)
def test_secret_is_inferred_from_its_name(variables):
    assert infer_variable_secrets(variables) == {SECRET}


@pytest.mark.parametrize(
    "code",
    [
        "connect(password='{}')",
        'c = {{"db_pwd": "{}"}}',
        'x\nos.environ["A_SECRET"] = "{}"',
        "session.auth = ('me', '{}')",
        "dsn = 'host=db password={} port=1'",
        "url = 'jdbc:postgresql://db/x?password={}&ssl=1'",
        "odbc = 'UID=me;PWD={};'",
        "!mysql --password {} db",
        'run(["mysql", "--password", "{}"])',
        "get(url, HTTPBasicAuth('me', '{}'))",
    ],
)
def test_secret_is_inferred_from_code(code):
    source = code.format(PASSWORD)
    assert infer_text_secrets(source.encode()) == {PASSWORD}
    assert infer_text_secrets(json.dumps(source).encode()) == {PASSWORD}


def test_secret_is_inferred_from_a_pickled_keyword():
    assert infer_text_secrets(pickle.dumps(partial(print, password=PASSWORD))) == {PASSWORD}


@pytest.mark.parametrize("token", TOKENS, ids=lambda token: token[:8])
def test_token_is_inferred_from_its_format(token):
    for text in (pickle.dumps([token]), json.dumps(f"first line\n{token} last").encode()):
        assert infer_text_secrets(text) == {token}


@pytest.mark.parametrize("token", TOKENS, ids=lambda token: token[:8])
def test_token_is_inferred_anywhere_in_a_pickle(token):
    for padding in (50_000, 50_001, 262_140):
        data = pickle.dumps(bytes(padding) + f"the value is {token} now".encode())
        assert infer_pickle_secrets([data], list) == {token}


def test_fields_that_share_a_pickled_name_are_inferred():
    passwords = [f"{PASSWORD}{n}" for n in range(5)]
    records = [{"text": "-" * 40_000}, *({"password": password} for password in passwords)]
    assert infer_pickle_secrets([pickle.dumps(records)], lambda: records) == set(passwords)


@pytest.mark.parametrize(
    "expression",
    [
        "[{'n': 1, 'password': password} for password in column]",
        "__import__('pandas').DataFrame({'n': 1, 'password': column})",
        "__import__('pandas').Series(column, name='password')",
        "__import__('polars').DataFrame({'n': 1, 'password': column})",
        "__import__('pyarrow').table({'password': column})",
    ],
)
def test_column_is_inferred_from_its_name(expression):
    column = [f"{PASSWORD}{n}" for n in range(100)]
    table = eval(expression, {"column": [*column, None]})
    assert infer_variable_secrets({"tables": {"users": table}}) == set(column)


def test_adjacent_tokens_are_separated():
    tokens = ["hf_" + SECRET * 2 + letter for letter in "abc"]
    assert infer_text_secrets("".join(tokens).encode()) == set(tokens)


def test_private_key_is_inferred():
    text = "-----BEGIN PRIVATE " + f"KEY-----\n{SECRET * 2}\n-----END"
    assert infer_variable_secrets({"pem": text}) == {SECRET * 2 + "\n"}


@pytest.mark.parametrize(
    "value",
    [
        {"prefix_token": "<|fim_prefix|>", "token": "0xA0b86991c6218b36"},
        {"sort_key": SECRET, "next_page_token": SECRET, "key": SECRET.lower()},
        {"api_key": "OPENAI_API_KEY", "password": "required", "secret_name": SECRET},
        {"credentials": "keys/prod1", "private_key": "~/.ssh/id_ed25519"},
        {"password": "Enter your password", "author": SECRET, "passenger": SECRET},
        ["task-" + SECRET, "sk-learn-is-a-library-for-learning", "AKIA" + "GLV" * 20],
        "call(api_key=settings_of_the_client.value, password=read_the_password())",
        [{"token": f"{SECRET}{n}"} for n in range(100)],
    ],
)
def test_ordinary_data_has_no_secret(value):
    assert infer_variable_secrets({"value": value}) == set()


def test_inference_runs_no_user_code_and_ends_in_a_cycle():
    class Guarded(dict):
        def __getattribute__(self, name):
            raise SystemExit(name)

    value = Guarded(api_key=SECRET)
    value["self"] = value
    assert infer_variable_secrets({"value": value}) == {SECRET}


def test_repeated_search_finds_the_same_secrets_and_new_ones():
    tokens = [b"hf_" + letter * 34 for letter in (b"a", b"b")]
    for token in (*tokens, *tokens):
        chunk = b"filler " * 10_000 + token + b" end"
        assert infer_pickle_secrets([chunk], list) == {token.decode()}


def test_secret_of_a_string_subclass_is_inferred():
    class QuotedString(str):
        __slots__ = ()

    secrets = infer_variable_secrets({"config": {"client_secret": QuotedString(SECRET)}})
    assert secrets == {SECRET}
    assert set(map(type, secrets)) == {str}
