"""A step is keyed by the parts of its arguments, globals and closure that it reads."""

import logging

import pytest

from nbcheckpoint.management.listing import RowAction
from nbcheckpoint.management.operations import CommandScope, apply_action
from nbcheckpoint.steps.call import TrackedCall

PLACEMENTS = {
    "argument": "@step\ndef read(data): return work(1) or {}\ndef call(): return read(value)",
    "global": "@step\ndef read(): return work(1) or {}\ndef call(): return read()",
    "closure": (
        "def create(data):\n @step\n def read(): return work(1) or {}\n return read\n"
        "def call(): return create(value)()"
    ),
}


def define_step(main, placement, expression):
    name = "value" if placement == "global" else "data"
    main.run(PLACEMENTS[placement].format(expression.replace("X", name)))


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize(
    "expression",
    ["X['a']", "X.get('a', 0)", "sum(X['a'] for _ in 'a')", "X['a'] + ('c' in X)"],
)
def test_other_key_does_not_invalidate(main, placement, expression):
    define_step(main, placement, expression)
    assert main.run("value = {'a': 1, 'b': 1}\ncall()") == [1]
    assert main.run("value['b'] = [2]\ncall()\nvalue = {'z': 0, 'a': 1}\ncall()") == []
    assert main.run("value['a'] = 5\nassert call() == 5") == [1]


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize(
    "expression",
    [
        *("len(X)", "X[chr(98)]", "X.get(chr(98))", "X.get('a' * 0 + 'b'.lower())"),
        *("eval('X')['b']", "[X][0]['b']", "f'{X}'", "(lambda: dict(X))()['b']"),
        *("('b' if X['a'] else 'c') in X", "(X if X['a'] else {})['b']"),
    ],
)
def test_any_other_use_counts_the_whole_object(main, placement, expression):
    define_step(main, placement, f"(X['a'], {expression})")
    main.run("value = {'a': 1, 'b': 1}\ncall()")
    code = "value = {'a': 1, 'c': 1, 'd': 1}\ntry: call()\nexcept KeyError: pass"
    assert main.run(code) == [1]


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_result_aliases_the_live_part(main, placement):
    define_step(main, placement, "[X['items']]")
    main.run("value = {'items': [[1]]}\ncall()")
    assert main.run("value = {'first': [[0]], 'items': [[1]]}\nresult = call()") == []
    assert main.evaluate("result[0] is value['items']")


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_mutation_of_a_part_is_repeated_on_that_part(main, placement):
    define_step(main, placement, "X['items'].append(1)")
    for value in ("{'items': []}", "{'first': [], 'items': []}", "{'first': [], 'items': []}"):
        work_log = main.run(f"value = {value}\ncall()")
        assert main.evaluate("value['items'], value.get('first', [])") == ([1], [])
    assert work_log == []


@pytest.mark.parametrize("call", ["update(target, source)", "update_global(target)"])
def test_container_that_becomes_an_alias_of_a_mutated_input_is_a_miss(main, call):
    main.run("""
        @step
        def update(target, source): target.update(a=2); return source['a']
        @step
        def update_global(target): target.update(a=2); return source['a']
    """)
    assert main.run(f"target, source = {{'a': 1}}, {{'a': 1}}\nassert {call} == 1") == []
    main.run("target = source = {'a': 1}")
    assert main.evaluate(call) == 2


def test_locals_counts_every_argument(main):
    main.run("@step\ndef render(row): return row['a'] and '{row}'.format(**locals())")
    main.run("render({'a': 1})")
    assert main.evaluate("render({'a': 1, 'b': 2})") == "{'a': 1, 'b': 2}"


def test_rows_and_columns_of_a_frame(main):
    main.run("""
        import pandas as pd
        @step
        def label(row): return work(row.text) or row["text"].upper()
        @step
        def select(frame): return work("select") or frame["size"]
        @step
        def search(frame, limits): return limits["a"] and len(frame.query("size > @limits['b']"))
        df = pd.DataFrame({"text": ["a", "b"], "size": [1, 2]})
        df.apply(label, axis=1), select(df), search(df, {"a": 1, "b": 0})
    """)
    assert main.run("df['label'] = df.apply(label, axis=1)\nselect(df)") == []
    assert main.evaluate("search(df, {'a': 1, 'b': 1})") == 1
    assert main.run("df.index = [5, 6]\nselect(df)") == ["select"]
    assert main.run("select(df.astype({'size': float}))") == ["select"]


def test_write_through_an_extracted_column_is_not_cached(main):
    main.run("import pandas as pd\n@step\ndef erase(frame): frame['a'].array[0] = 0")
    with pytest.warns(UserWarning, match="memory of a column of `frame`"):
        for _ in range(2):
            main.run("df = pd.DataFrame({'a': pd.array([1])})\nerase(df)\nassert df.a[0] == 0")


def test_miss_names_the_part(main, caplog):
    main.run("config = {'prefix': 1}\n@step\ndef ask(): return config['prefix']\nask()")
    with caplog.at_level(logging.INFO, "nbcheckpoint"):
        main.run("config.update(prefix=2, title=1)\nask()")
    assert caplog.messages == ['ask: running again, because `config["prefix"]` changed']


def test_caller_is_keyed_by_the_parts_that_its_step_read(main):
    main.run("""
        @step
        def inner(): return config["a"]
        @step
        def outer(): return work("outer") or inner()
        config = {"a": 1}
        inner(), outer()
    """)
    assert main.run("config['b'] = 1\nouter()") == []
    assert main.run("config['a'] = 2\nouter()") == ["outer"]


def test_calls_are_explained_and_adopted_after_an_edit_that_reads_other_parts(main, capsys):
    code = "@step\ndef ask(row): return work(1) or nbcheckpoint.spend(1) or {}"
    main.run("rows = [{'a': 1, 'b': 2}, {'a': 3, 'b': 4}]")
    main.run(code.format("row['a']") + "\nlist(map(ask, rows))")
    main.run(code.format("row['a'] + row['b']") + "\nask(rows[0])")
    assert "because its code changed" in "".join(capsys.readouterr())
    apply_action(RowAction.ADOPT, CommandScope(main.store, None), ["ask"])
    assert main.evaluate("ask(rows[1])") == 3


def test_narrowed_calls_use_the_fast_path(main, monkeypatch):
    main.run("config = {'a': 1}\n@step\ndef add(row): return row['a'] + config['a']")
    main.run("add({'a': 0})")
    monkeypatch.setattr("nbcheckpoint.steps.context._CONTEXT_LIFETIME_SECONDS", 3600)
    monkeypatch.setattr("nbcheckpoint.steps.context._cached_context", None)
    main.run("add({'a': 1})")
    monkeypatch.delattr(TrackedCall, "_capture_call")
    assert main.evaluate("add({'a': 2}), add.is_cached({'a': 2, 'b': 0})") == (3, True)


def test_definitions_that_only_other_parts_reach_are_not_inputs(main):
    code = """
        import dataclasses
        @dataclasses.dataclass
        class Options:
            scale: object = lambda number: number * rate
            format: object = lambda: title
            size: int = {size}
        options, rate, title = Options(), {rate}, {size}
        @step
        def compute(): return work(1) or options.scale(2)
        assert compute() == 2 * rate
    """
    assert main.run(code.format(size=1, rate=1)) == [1]
    assert main.run(code.format(size=2, rate=1)) == []
    assert main.run(code.format(size=2, rate=2)) == [1]
