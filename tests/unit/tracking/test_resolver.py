from functools import lru_cache

from nbcheckpoint.tracking.inputs import UNDEFINED_DIGEST, InputKey, InputKind, make_variable_key


def test_variable_is_traversed_once(resolver, namespace):
    namespace["x"] = [1]
    digest = resolver.compute_variable_digest("x")
    namespace["x"].append(2)
    assert resolver.compute_variable_digest("x") == digest
    assert resolver.compute_fingerprint(namespace["x"]) != digest


def test_missing_values_are_undefined(resolver, monkeypatch):
    monkeypatch.delenv("UNSET_NAME", raising=False)
    key = InputKey(InputKind.ENVIRONMENT, "UNSET_NAME")
    assert resolver.compute_variable_digest("x") == UNDEFINED_DIGEST
    assert resolver.compute_digest(key) == UNDEFINED_DIGEST
    monkeypatch.setenv("UNSET_NAME", "")
    assert resolver.compute_digest(key) != UNDEFINED_DIGEST


def test_replacing_graphs_leaves_the_original(resolver, namespace):
    namespace.update(x=[1], y=[2])
    copy = resolver.with_graphs({"x": resolver.get_graph("y")})
    assert copy.compute_variable_digest("x") == resolver.compute_variable_digest("y")
    assert resolver.compute_variable_digest("x") != resolver.compute_variable_digest("y")


def test_aliasing_digest_is_empty_without_shared_objects(resolver, namespace):
    shared = []
    namespace.update(a=[shared], b=[shared], c=[[]])
    assert resolver.compute_aliasing_digest(["a", "b"])
    assert resolver.compute_aliasing_digest(["a", "c"]) == ""


def test_only_a_filled_function_cache_has_a_digest(resolver, namespace):
    exec("def double(x): return 2 * x", namespace)
    namespace.update(cold=lru_cache(namespace["double"]), warm=lru_cache(namespace["double"]))
    namespace["warm"](1)
    assert resolver.compute_digest(InputKey(InputKind.FUNCTION_CACHE, "cold")) == ""
    assert resolver.compute_digest(InputKey(InputKind.FUNCTION_CACHE, "warm"))


def test_lazy_import_is_pending_until_imported(resolver, namespace, write_module):
    write_module("lazy_target", "rate = 3")
    exec("lazy from lazy_target import rate", namespace)
    inputs = {make_variable_key("rate"): "digest"}
    assert resolver.find_pending_imports(inputs) == {make_variable_key("rate"): "lazy_target"}
    resolver.import_lazy_targets(inputs)
    assert resolver.find_pending_imports(inputs) == {}
    assert resolver.compute_variable_digest("rate") == resolver.compute_fingerprint(3)
