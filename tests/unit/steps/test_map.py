import pytest

DOUBLE = "def double(number): return work(number) or number * 2"


def test_only_new_items_run_and_equal_items_are_separate_calls(main):
    main.run(DOUBLE)
    assert main.run("nbcheckpoint.map(double, [1, 2, 1])") == [1, 2, 1]
    assert main.run("results = nbcheckpoint.map(double, [3, 1, 1, 1, 2])") == [3, 1]
    assert main.namespace["results"] == [6, 2, 2, 2, 4]


def test_items_in_threads_are_cached(main):
    main.run(DOUBLE)
    code = """
        import joblib
        with joblib.parallel_config(backend="threading"):
            results = nbcheckpoint.map(double, range(4), n_jobs=2)
    """
    assert sorted(main.run(code)) == [0, 1, 2, 3]
    assert (main.run(code), main.namespace["results"]) == ([], [0, 2, 4, 6])


def test_failure_names_its_item_and_keeps_earlier_items(main):
    main.run("def invert(number): return work(number) or 1 / number")
    with pytest.raises(ZeroDivisionError, match=r"\(in invert, at item 2 of 3, 0\)"):
        main.run("nbcheckpoint.map(invert, [1, 0, 2])")
    assert main.run("nbcheckpoint.map(invert, [1, 2])") == [2]


def test_error_whose_argument_is_data_gets_a_note(main):
    with pytest.raises(KeyError) as error:
        main.run("def find(key): return {}[key]\nnbcheckpoint.map(find, ['a'])")
    assert error.value.args == ("a",)
    assert error.value.__notes__ == ["In find, at item 1 of 1, 'a'."]


def test_hit_with_effects_changes_the_inputs_of_the_next_item(main):
    main.run("def append(item): return work(item) or log.append(item) or len(log)")
    code = "log = []\nresults = nbcheckpoint.map(append, 'abc')"
    assert main.run(code) == ["a", "b", "c"]
    assert (main.run(code), main.namespace["results"]) == ([], [1, 2, 3])
