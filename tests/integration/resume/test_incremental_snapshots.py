"""The commands that read or remove an incremental snapshot."""

CELL = """
    %%checkpoint grow --every 1
    out = []
    for n in range(6):
        work(n)
        out.append(str(n) * 20_000)
        print('item', n)
"""


def test_killed_run_is_restored_exported_resumed_and_cleaned(nb):
    nb.crash_at(4, CELL)
    assert list(nb.directory.rglob("changes.log"))
    assert nb.run_cli("check").returncode == 0
    nb.run("%checkpoints export grow exported")
    assert list((nb.directory / "exported").iterdir())
    nb.run("%checkpoints restore grow")
    assert nb.evaluate("out") == [str(n) * 20_000 for n in range(4)]
    result = nb.run(CELL)
    assert (result.work, result.text.count("item 3\n")) == (["4", "5"], 1)
    nb.run("%checkpoints clean grow")
    assert not list(nb.directory.rglob("changes.log"))
