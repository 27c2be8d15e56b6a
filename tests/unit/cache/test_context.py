import time
from dataclasses import replace

from nbcheckpoint.cache import context as context_module
from nbcheckpoint.cache.context import CacheOptions, get_current_context
from nbcheckpoint.storage.store import NO_NOTEBOOK


def test_expiry_is_measured_from_the_creation_time():
    assert CacheOptions(expires=10).has_expired(time.time() - 20)
    assert not CacheOptions(expires=10).has_expired(time.time())
    assert not CacheOptions().has_expired(0)


def test_code_digest_depends_on_name_code_and_version_only(notebook):
    digest = notebook.make_request("y = 1").code_digest
    assert notebook.make_request("y = 1", force=True, skip=("y",)).code_digest == digest
    assert notebook.make_request("y = 2").code_digest != digest
    assert notebook.make_request("y = 1", "other").code_digest != digest
    assert notebook.make_request("y = 1", version=2).code_digest != digest


def test_key_depends_on_the_inputs_but_not_on_their_order(notebook):
    compute_key = notebook.make_request("y = 1").compute_key
    assert compute_key({"a": "1", "b": "2"}) == compute_key({"b": "2", "a": "1"})
    assert compute_key({"a": "1"}) != compute_key({"a": "2"})


def test_unnamed_code_has_a_series_of_its_own(notebook):
    first, second = notebook.make_request("y = 1"), notebook.make_request("y = 2")
    assert first.destination.series == second.destination.series
    first, second = replace(first, is_named=False), replace(second, is_named=False)
    assert first.destination.series != second.destination.series
    assert replace(first, series="explicit").destination.series == "explicit"


def test_the_last_provider_supplies_the_current_context(notebook, monkeypatch):
    monkeypatch.setattr(context_module, "context_providers", [])
    assert get_current_context().notebook == NO_NOTEBOOK
    context_module.context_providers += [lambda: None, lambda: notebook.context]
    assert get_current_context() is notebook.context
