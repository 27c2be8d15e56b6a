"""Deferred annotations are read and set without being evaluated."""

from functools import partial

from nbcheckpoint.serialization import annotations


def test_cache_is_set_without_losing_the_annotate_function():
    def function(x: int): ...

    annotations.set_annotations(function, function.__annotate__, {"x": str})
    assert (function.__annotations__, function.__annotate__(1)) == ({"x": str}, {"x": int})


def test_signature_does_not_evaluate_annotations():
    evaluations = []

    def function(x: evaluations.append(1), y=2): ...

    assert list(annotations.get_signature(partial(function, 1)).parameters) == ["y"]
    assert evaluations == []
