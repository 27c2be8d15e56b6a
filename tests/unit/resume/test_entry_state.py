import random

import pytest

from nbcheckpoint.errors import UnsupportedObjectError
from nbcheckpoint.resume.entry_state import EntryState


def capture_entry_state(notebook, *names):
    resolver = notebook.context.create_resolver()
    return EntryState([(name,) for name in names], resolver.scopes, resolver.secrets, lambda _: ())


def test_rollback_restores_contents_and_bindings_that_a_function_reads(notebook):
    notebook.execute("items = alias = [1]; limit = 2\ndef load(): return items[:limit]")
    entry_state = capture_entry_state(notebook, "load")
    assert not entry_state.has_changed_variables()
    notebook.execute("items.append(2); limit = 5")
    assert entry_state.has_changed_variables()
    assert entry_state.make_rollback(["items", "limit"]).is_empty
    entry_state.make_rollback().apply(notebook.context.scopes, {})
    assert (notebook.variables["alias"], notebook.variables["limit"]) == ([1], 2)


def test_mutation_of_an_object_that_was_only_hashed_cannot_be_rolled_back(notebook):
    notebook.execute("data = bytearray(3)")
    entry_state = capture_entry_state(notebook, "data")
    notebook.execute("data[0] = 1")
    with pytest.raises(UnsupportedObjectError, match="the loop changes `data`"):
        entry_state.make_rollback()


def test_use_of_a_global_generator_is_detected(notebook):
    entry_state = capture_entry_state(notebook)
    assert not entry_state.has_changed_random_states()
    random.random()
    assert entry_state.has_changed_random_states()
