"""Secrets are recognized, hidden in every encoding, and restored from live values."""

import base64

import numpy as np
import pytest

from nbcheckpoint.serialization.secrets import (
    MissingSecretError,
    SecretRegistry,
    find_url_passwords,
    has_placeholder,
    is_credential,
)

SECRET = "sk-4f9a1c77b2e0"


@pytest.mark.parametrize(
    "name", ["api_key", "HF_TOKEN", "dbPassword", "AWS_SECRET_ACCESS_KEY", "GROQ_KEY", "token"]
)
def test_credential_names(name):
    assert is_credential(name, SECRET)
    assert not is_credential(name, "short")


@pytest.mark.parametrize(
    "name",
    [
        "TOKENIZERS_PARALLELISM",
        "sort_key",
        "SORT_KEY",
        "eos_token",
        "max_tokens",
        "PWD",
        "key",
        "token_file",
    ],
)
def test_other_names_are_not_credentials(name):
    assert not is_credential(name, SECRET)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("S3_KEY", "data/2024/jan.csv"),
        ("TARGET_KEY", "sale_price"),
        ("first_pass", "A draft of 12 words."),
        ("token", "beautiful"),
    ],
)
def test_ambiguous_names_with_ordinary_values_are_not_credentials(name, value):
    assert not is_credential(name, value)


@pytest.mark.parametrize(
    ("prefix_length", "suffix_length"), [(0, 99_000), (99_001, 0), (2**20 - 2, 99_000)]
)
def test_password_is_found_at_any_offset_in_binary_data(prefix_length, suffix_length):
    def scan_embedded(text, namespace):
        noise = np.random.default_rng(0).bytes(prefix_length + suffix_length)
        data = noise[:prefix_length] + text + noise[prefix_length:]
        return SecretRegistry(namespace).scan_buffer(data, include_utf32=False)

    assert scan_embedded(f" db://me:{SECRET}@host".encode(), {})
    header = b"Basic " + base64.b64encode(f"me:{SECRET}".encode())
    assert scan_embedded(header, {"api_key": SECRET})
    assert not scan_embedded(b"Basic ://@", {"api_key": SECRET})


def test_short_url_password_includes_its_delimiters():
    assert find_url_passwords(f"db://me:pass@host db://me:{SECRET}@host") == [":pass@", SECRET]


@pytest.mark.parametrize(
    "text",
    [
        f"{SECRET}/&",
        f"?p={SECRET}%2F%26",
        "Basic " + base64.b64encode(f"me:{SECRET}/&".encode()).decode(),
    ],
    ids=["plain", "query string", "basic authentication"],
)
def test_hidden_secret_is_revealed_in_its_encoding(text):
    namespace = {"password": f"{SECRET}/&"}
    [hidden] = SecretRegistry(namespace).hide_in_json([text])
    assert has_placeholder(hidden)
    assert SECRET not in hidden
    assert SecretRegistry(namespace).reveal_secrets(hidden) == text


def test_reveal_needs_the_same_secret_or_a_candidate():
    hidden = SecretRegistry({"api_key": SECRET}).hide_secrets(SECRET)
    secrets = SecretRegistry({"api_key": "another-password"})
    with pytest.raises(MissingSecretError, match="`api_key`"):
        secrets.reveal_secrets(hidden)
    assert secrets.reveal_secrets(hidden, [SECRET]) == SECRET


def test_replaceable_secret_is_revealed_from_its_source(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", SECRET)
    secrets = SecretRegistry({})
    secrets.replaceable_secrets = {SECRET}
    hidden = secrets.hide_secrets(SECRET)
    assert hidden == "[secret $HF_TOKEN ]"
    monkeypatch.setenv("HF_TOKEN", "another-password")
    assert SecretRegistry({}).reveal_secrets(hidden) == "another-password"


def test_truncated_secret_is_redacted():
    secrets = SecretRegistry({"api_key": SECRET * 2})
    assert secrets.redact_secrets(f"{SECRET}...") == "[a secret]..."


def test_json_without_secrets_is_not_copied():
    data = {"text": ["ordinary"]}
    assert SecretRegistry({"api_key": SECRET}).hide_in_json(data) is data


def test_secret_created_by_a_run_is_new_unless_it_is_a_literal():
    namespace = {}
    secrets = SecretRegistry(namespace)
    namespace["api_key"] = SECRET
    secrets.update_after_run([])
    assert secrets.list_new_sources([]) == ["api_key"]
    assert secrets.list_new_sources([f"Bearer {SECRET}"]) == []
