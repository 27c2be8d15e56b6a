import pytest

from nbcheckpoint.errors import MigrationError
from nbcheckpoint.tracking import migrations


def test_exception_is_not_cached(main):
    main.run("@step\ndef fail(): work('fail'); raise ValueError")
    for _ in range(2):
        with pytest.raises(ValueError):
            main.run("fail()")
        assert main.work_log == ["fail"]


@pytest.mark.parametrize(
    ("body", "argument", "expected"),
    [
        ("return (n for n in rows)", "'ab'", "because its result cannot be saved"),
        ("global lost; lost = (n for n in rows)", "'ab'", "because it assigns `lost`"),
        ("pass", "(n for n in 'ab')", "because the state of `rows` cannot be read"),
        ("rows.append(n for n in 'ab')", "[]", "because it changes `rows`"),
    ],
)
def test_uncacheable_call_runs_and_warns_once(main, body, argument, expected):
    main.run(f"@step\ndef process(rows):\n    work(1)\n    {body}")
    with pytest.warns(UserWarning, match=expected) as warnings:
        assert main.run(f"process({argument}), process({argument})") == [1, 1]
    assert len(warnings) == 1


def test_misspelled_ignore_entry_gets_a_suggestion(main):
    with pytest.warns(UserWarning, match="ignore='clint' matched nothing. Did you mean 'client'"):
        main.run("@step(ignore='clint')\ndef ask(client): pass\nask(1)")


def test_old_result_is_migrated_once_and_kept_if_the_migration_fails(main, monkeypatch):
    monkeypatch.setattr(migrations, "_migrations", {})
    main.run("@step\ndef score(number): return work(number) or number\nscore(1)")
    main.run("@step(version=2)\ndef score(number): return work(number) or [number]")
    with pytest.raises(MigrationError):
        main.run("nbcheckpoint.migration('score')(lambda old: old / 0)\nscore(1)")
    main.run("nbcheckpoint.migration('score')(lambda old: work('migrated') or [old])")
    assert main.run("results = score(1), score(1), score(2)") == ["migrated", 2]
    assert main.namespace["results"] == ([1], [1], [2])


@pytest.mark.parametrize("definition", ["def choice(): pass", "class choice: pass"])
def test_call_that_returns_a_notebook_definition_is_cached(main, definition):
    main.run(f"{definition}\n@step\ndef select():\n    work(1)\n    return choice")
    assert main.run("select(), select()") == [1]
    assert main.evaluate("select() is choice") is True
