"""The entries of an `lru_cache` at a hit."""

from functools import cache

import pytest

from nbcheckpoint.errors import UnsupportedObjectError
from nbcheckpoint.serialization.cached_results import bind_live_results, make_cache_patches
from nbcheckpoint.serialization.capture import Capture, CaptureRequest
from nbcheckpoint.serialization.secrets import SecretRegistry
from tests.unit.serialization.samples import build_graph


def create_cached_function(name="get_config"):
    namespace = {"__name__": "__main__"}
    exec(f"def {name}(level): return [level]", namespace)
    return cache(namespace[name])


def test_variable_is_bound_to_an_equal_live_result():
    function = create_cached_function()
    live = function(1)
    [(fill, _, _)] = make_cache_patches({}, {"function": function})["function"]
    values = {"config": [1]}
    patches = [(fill, function, ([((1,), {}, values["config"])], False))]
    bind_live_results(values, patches)
    assert values["config"] is live
    live.append(2)
    with pytest.raises(UnsupportedObjectError, match="has cached another result"):
        bind_live_results(values, patches)


@pytest.mark.parametrize(
    "name", ["get_secret", "fetch_token", "api_key", "getToken", "get_apikey", "login"]
)
def test_results_of_a_secret_getter_are_not_saved(name):
    function = create_cached_function(name)
    function(1)
    assert make_cache_patches({}, {name: function}) == {}


@pytest.mark.parametrize(("result", "copy_count"), [("level", 1), ("[level]", 2)])
def test_values_are_stored_twice_only_if_they_may_alias_an_entry(result, copy_count):
    exec(f"def get_config(level): return {result}", namespace := {"__name__": "__main__"})
    function = namespace["get_config"] = cache(namespace["get_config"])
    request = CaptureRequest({"data": bytearray(b"payload")}, {"get_config": build_graph(function)})
    function(1)
    files = Capture(request, namespace, SecretRegistry({})).data.files
    assert sum(b"payload" in b"".join(chunks) for chunks in files.values()) == copy_count
