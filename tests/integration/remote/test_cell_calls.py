"""The calls inside a cell, on a remote."""

SETUP = """
    import nbcheckpoint
    def ask(number):
        if number == 3:
            wait_until_uploaded()
        work(number), nbcheckpoint.spend(0.01)
        return number * number
"""
CELL = "%%checkpoint squares\nsquares = list(map(ask, range(5)))"


def test_finished_calls_are_reused_on_another_machine(create_machine, directory_remote):
    first, second = create_machine(directory_remote), create_machine(directory_remote)
    (first.home / "analysis.ipynb.kill_label").write_text("3")
    first.nb.run(SETUP)
    assert first.nb.try_run(CELL).died
    second.nb.run(SETUP)
    assert second.nb.run(CELL).work == ["3", "4"]
    assert second.nb.evaluate("squares") == [0, 1, 4, 9, 16]
