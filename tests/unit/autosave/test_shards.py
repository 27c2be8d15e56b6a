from nbcheckpoint.autosave.index import INLINE_LOCATION
from nbcheckpoint.storage.autosaves import get_checkpoint_address


def test_short_json_values_are_stored_in_the_index(autosaved):
    autosaved.run_cell("x = [1, 'a']")
    entry = autosaved.entries["x"]
    assert (entry.location, entry.inline_json) == (INLINE_LOCATION, '[1, "a"]')


def test_small_values_share_a_shard_and_large_ones_do_not(autosaved):
    autosaved.run_cell("a = bytes(200); b = bytes(300)")
    autosaved.run_cell("c = bytes(900_000); d = bytes(900_001)")
    a, b, c, d = (autosaved.entries[name].location for name in "abcd")
    assert a == b
    assert len({a, c, d, INLINE_LOCATION}) == 4


def test_large_checkpoint_of_a_cell_is_referenced(autosaved):
    checkpoint = autosaved.notebook.save("x = bytes(100_000)")
    autosaved.run_cell("", checkpoint_by_variable={"x": checkpoint})
    assert autosaved.entries["x"].location == get_checkpoint_address(checkpoint)


def test_large_shard_of_an_earlier_kernel_is_reused(autosaved):
    autosaved.run_cell("x = bytes(2_000_000)")
    location = autosaved.entries["x"].location
    autosaved.crash()
    autosaved.run_cell("x = bytes(2_000_000)")
    assert autosaved.entries["x"].location == location
