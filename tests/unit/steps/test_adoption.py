from pathlib import Path

import pytest

from nbcheckpoint.cache.occurrences import restart_numbering
from nbcheckpoint.management.listing import RowAction
from nbcheckpoint.management.operations import CommandScope, apply_action
from nbcheckpoint.tracking import packages

SCALE = "@step\ndef scale(number): return work(number) or {}"


@pytest.fixture
def adopt(main):
    def apply(name, action=RowAction.ADOPT):
        return apply_action(action, CommandScope(main.store, None), [name])

    return apply


def test_calls_are_kept_across_one_edit_only(main, adopt):
    main.run(SCALE.format("number * 2") + "\nscale(1), scale(2), scale(3)")
    main.run(SCALE.format("number * 3"))
    adopt("scale")
    assert main.evaluate("scale.is_cached(1), scale.is_cached(4)") == (True, False)
    assert main.run("results = nbcheckpoint.map(scale, [1, 2, 4])") == [4]
    assert main.namespace["results"] == [2, 4, 12]
    adopt("scale", RowAction.UNDO_ADOPT)
    assert main.run("scale(1), scale(3)") == [3]
    main.run(SCALE.format("number * 4"))
    assert main.run("scale(1)") == [1]


def test_request_is_bound_to_the_first_code_and_variables_that_use_it(main, adopt):
    main.run("rate = 2\n" + SCALE.format("number * rate") + "\nscale(1), scale(2)")
    adopt("scale")
    assert main.run("rate = 3\nscale(1)") == []
    assert main.run("rate = 4\nscale(1)") == [1]
    assert main.run("rate = 3\n" + SCALE.format("rate * number") + "\nscale(2)") == [2]


def test_call_with_the_same_variables_is_preferred(main, adopt):
    main.run(SCALE.format("number * rate") + "\nfor rate in (2, 3): scale(1)")
    adopt("scale")
    main.run(SCALE.format("rate * number"))
    assert main.run("results = []\nfor rate in (2, 3): results.append(scale(1))") == []
    assert main.namespace["results"] == [2, 3]


def test_calls_are_kept_across_a_library_upgrade(main, adopt, monkeypatch):
    main.run("import joblib\n" + SCALE.format("joblib and number") + "\nscale(1)")
    monkeypatch.setattr(main.namespace["joblib"], "__version__", "99")
    assert packages.get_package_version("joblib") == "99"
    main.run(SCALE.format("joblib and number"))
    assert not main.evaluate("scale.is_cached(1)")
    adopt("scale")
    assert main.run("scale(1)") == []


def test_call_whose_file_changed_or_that_is_invalidated_runs(main, adopt):
    for name in "abc":
        Path(name).write_text("old")
    main.run(SCALE.format("open(number).read()") + "\nscale('a'), scale('b'), scale('c')")
    adopt("scale")
    Path("a").write_text("newer")
    main.run(SCALE.format("open(number).read().strip()") + "\nscale.invalidate('b')")
    assert main.run("scale('a'), scale('b'), scale('c')") == ["a", "b"]
    Path("c").write_text("newer")
    assert main.run("scale('c')") == ["c"]


def test_adopted_calls_keep_their_order_effects_and_output(main, adopt, capsys):
    code = "import os\n@step\ndef draw(log):\n work({}); log.append(1); print('drawn')\n"
    code += " return os.urandom(8)\nlogs = [[], []]\nsamples = list(map(draw, logs))"
    main.run(code.format(1))
    samples = main.namespace["samples"]
    adopt("draw")
    for _ in range(2):
        restart_numbering()
        assert main.run(code.format(2)) == []
        assert main.evaluate("samples, logs") == (samples, [[1], [1]])
    assert capsys.readouterr().out.count("drawn") == 6
