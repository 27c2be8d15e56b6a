"""Restoring from a store whose journal has lost its most recent entries."""

import re


def test_restore_rejects_a_version_that_may_not_be_the_latest(nb):
    nb.run("%%checkpoint x\nx = 1")
    nb.run("%%checkpoint y\ny = 1")
    (journal,) = nb.directory.glob(".nbcheckpoint/*/notebooks/*.jsonl")
    earlier_journal = journal.read_bytes()
    nb.run("%%checkpoint x\nx = 2")
    nb.run("del x, y")
    journal.write_bytes(earlier_journal)
    error = nb.try_run("%checkpoints restore").error
    assert nb.evaluate("('x' in globals(), y)") == (False, 1)
    restore_command, load_expression = re.findall("`(.*?)`", error)
    nb.run(f"import nbcheckpoint\n%checkpoints {restore_command}")
    assert nb.evaluate(f"(x, {load_expression})") == (1, {"x": 2})
    nb.run("%%checkpoint x\nx = 1")
    nb.run("%checkpoints restore x")
