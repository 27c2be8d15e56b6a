"""Calls of a step inside `unittest.mock.patch` and `catch_warnings(record=True)`."""

import pytest

SETUP = """
    import platform, warnings
    from unittest import mock
    @step
    def get_system(_=0): return work('system') or platform.platform(terse=True)
    @step
    def check(number):
        work(number)
        if number < 0: warnings.warn('negative', ResourceWarning)
"""
RECORD = """
    def record(number):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter('always')
            check(number)
        return [str(warning.message) for warning in caught]
"""


@pytest.mark.parametrize("call", ["get_system(0)", "nbcheckpoint.map(get_system, [0])[0]"])
def test_call_inside_a_patch_is_neither_restored_nor_stored(main, capsys, call):
    main.run(SETUP + "    real = get_system(0)")
    patched = (
        f"with mock.patch('platform._platform_cache', {{(False, True): 'fake'}}):\n    y = {call}"
    )
    assert (main.run(patched), main.run(patched)) == (["system"], ["system"])
    assert main.namespace["y"] == "fake"
    assert "not cached, because `platform._platform_cache` is patched" in capsys.readouterr().err
    assert (main.run(f"y = {call}"), main.evaluate("y == real")) == ([], True)


def test_patch_that_is_not_applied_leaves_calls_cached(main):
    main.run(
        SETUP + "    get_system(); patcher = mock.patch.object(platform.uname_result, '_asdict')"
    )
    assert main.run("get_system()") == []
    assert main.run("with patcher: get_system()") == ["system"]
    assert main.run("with mock.patch('sys.stdout'): get_system()") == []


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_recorded_warnings_are_those_of_a_plain_call(main, capsys):
    assert main.run(SETUP + RECORD + "    check(-1); check(-1)") == [-1]
    assert main.run("logs = [record(number) for number in (-1, -1, 1, 1)]") == [-1, -1, 1]
    assert main.namespace["logs"] == [["negative"], ["negative"], [], []]
    assert "not cached, because it issued a warning inside" in capsys.readouterr().err


def test_patch_of_a_third_party_method_is_seen(main):
    main.run("""
        import joblib
        from unittest import mock
        @step
        def describe(): return repr(joblib.Parallel(1))
        texts = [describe()]
        with mock.patch('joblib.Parallel.__repr__', lambda _: 'fake'): texts.append(describe())
    """)
    assert main.namespace["texts"] == ["Parallel(n_jobs=1)", "fake"]
