import logging
import time

import pytest

from nbcheckpoint.errors import UntrustedError
from nbcheckpoint.steps import lookup

SCALE = """
    @step
    def scale(number): return work(number) or number * factor
"""


def test_each_of_many_calls_with_equal_arguments_is_found(main):
    main.run(SCALE)
    code = "results = []\nfor factor in range(12): results.append(scale(2))"
    assert len(main.run(code)) == 12
    assert main.run(code) == []
    assert main.namespace["results"] == list(range(0, 24, 2))


def test_expired_call_runs_again(main, monkeypatch):
    main.run("@step(expires='1h')\ndef fetch(): work('fetch')\nfetch()")
    assert main.run("fetch()") == []
    later = time.time() + 7200
    monkeypatch.setattr(time, "time", lambda: later)
    assert main.run("fetch()") == ["fetch"]


def test_hit_repeats_effects_and_output(main, capsys):
    main.run("@step\ndef label(row): work(1); row['seen'] = True; print('labelled')\nlabel({})")
    assert main.run("row = {}\nlabel(row)") == []
    assert main.namespace["row"] == {"seen": True}
    assert capsys.readouterr().out == "labelled\n" * 2


def test_hit_propagates_its_inputs_to_the_enclosing_call(main, monkeypatch):
    main.run("""
        import os
        @step
        def inner(): return work("inner") or os.environ.get("MODEL")
        @step
        def outer(): return work("outer") or inner()
    """)
    assert main.run("inner(), outer(), outer()") == ["inner", "outer"]
    monkeypatch.setenv("MODEL", "large")
    assert main.run("outer()") == ["outer", "inner"]


def test_miss_logs_its_reason(main, caplog):
    main.run(SCALE)
    with caplog.at_level(logging.INFO, "nbcheckpoint"):
        main.run("for factor in (1, 2): scale(1)")
    assert caplog.messages == [
        "scale: running, because it is new",
        "scale: running again, because `factor` changed",
    ]


def test_call_that_fails_to_load_is_logged_and_runs(main, caplog, monkeypatch):
    def fail_to_decode(text):
        raise ValueError("injected failure")

    main.run(SCALE)
    main.run("factor = 2\nscale(1)")
    monkeypatch.setattr(lookup, "_decode_json", fail_to_decode)
    assert main.run("scale(1)") == [1]
    assert "scale: a call cannot be loaded (ValueError: injected failure)" in caplog.messages


def test_untrusted_call_raises_only_if_its_inputs_match(main, monkeypatch):
    main.run(SCALE)
    monkeypatch.setenv("NBCHECKPOINT_SECRET", "theirs-0123456789")
    main.run("factor = 2\nscale(1)")
    monkeypatch.delenv("NBCHECKPOINT_SECRET")
    with pytest.raises(UntrustedError, match="nbcheckpoint trust"):
        main.run("scale(1)")
    assert main.run("factor = 3\nscale(1)") == [1]
