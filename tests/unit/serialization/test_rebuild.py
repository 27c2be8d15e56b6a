"""Resolving definitions, and rebuilding functions of another Python version."""

import pytest

from nbcheckpoint.errors import CheckpointError
from nbcheckpoint.serialization import rebuild
from nbcheckpoint.serialization.function_source import StoredCode
from nbcheckpoint.serialization.scopes import UNBOUND


@pytest.fixture
def resolver():
    resolver = rebuild.DefinitionResolver(lambda name: len if name == "live" else UNBOUND, list)
    token = rebuild.current_resolver.set(resolver)
    yield resolver
    rebuild.current_resolver.reset(token)


def store_for_other_python(function):
    return StoredCode(b"old", StoredCode.from_code(function.__code__).fields | {"co_code": b"\xff"})


def test_live_definition_takes_precedence_and_is_not_filled(resolver):
    definition = rebuild.create_owned_definition("live", dict, ())
    rebuild.fill_definition(definition, (pytest.fail, "filled", {}))
    assert resolver.reused_definitions == {"live": len}


def test_stored_definition_is_loaded_once(resolver):
    assert rebuild.get_used_definition("ab") is rebuild.get_used_definition("ab")
    assert resolver.created_definitions == {"ab": ["a", "b"]}


def test_iterator_position_is_set_again_after_patches(resolver):
    iterator = iter(items := [0])
    rebuild.set_iterator_position(iterator, 2)
    items += [1, 2]
    [(function, target, arguments)] = resolver.deferred_patches
    function(target, *arguments)
    assert list(iterator) == [2]


def test_function_is_compiled_from_source(resolver):
    offset = 2
    original = lambda x: x + offset  # noqa: E731
    source = ("function", "lambda x: x + offset")
    function = rebuild.create_function(
        store_for_other_python(original), source, {}, original.__closure__
    )
    assert (function(1), resolver.list_missing_code()) == (3, [])


def test_function_without_source_is_missing_while_it_is_referenced(resolver):
    function = rebuild.create_function(store_for_other_python(lambda: 1), None, {}, ())
    assert rebuild.is_missing_code(function)
    assert [name.rpartition(".")[2] for name in resolver.list_missing_code()] == ["<lambda>"]
    with pytest.raises(CheckpointError, match="cannot be rebuilt"):
        function()
    del function
    assert resolver.list_missing_code() == []
