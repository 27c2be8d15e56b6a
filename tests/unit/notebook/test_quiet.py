import pytest

FIT_CELL = "%%checkpoint fit\nx = rate"


@pytest.fixture
def published(shell, monkeypatch, run_cell):
    """Turn on quiet mode, and return a list that receives each published text, or None if blank."""
    texts = []
    monkeypatch.setenv("NBCHECKPOINT_STATUS", "quiet")
    monkeypatch.setattr(
        shell.display_pub, "publish", lambda data, *_, **__: texts.append(data.get("text/plain"))
    )
    run_cell("rate = 1")
    return texts


def test_reason_is_shown_until_the_save_and_a_hit_shows_nothing(published, run_cell):
    run_cell(FIT_CELL)
    run_cell("rate = 2")
    published.clear()
    run_cell(FIT_CELL)
    assert (published[0], published[-1]) == ("fit: running, because `rate` changed", None)
    published.clear()
    run_cell(FIT_CELL)
    assert published == []


@pytest.mark.parametrize("allow_stdin", [True, False], ids=["interactive", "batch"])
@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("%%checkpoint fit\nx = 1 / 0", "fit: failed after"),
        ("%%checkpoint fit --depends absent\nx = 1", "fit: --depends absent matches no file"),
        ("%%checkpoint fit\nx = (i for i in 'ab')", "could not save"),
    ],
    ids=["failure", "topic", "unsaved"],
)
def test_failures_and_warnings_stay(shell, published, run_cell, source, expected, allow_stdin):
    shell.parent_header = {"content": {"allow_stdin": allow_stdin}}
    run_cell(source)
    assert expected in published[-1]


def test_batch_runner_receives_no_line_for_a_save(shell, published, run_cell):
    shell.parent_header = {"content": {"allow_stdin": False}}
    run_cell(FIT_CELL)
    assert (published, shell.user_ns["x"]) == ([], 1)


def test_message_of_a_step_lasts_until_the_outermost_cell_ends(shell, session, published, run_cell):
    shell.user_ns["sink"] = session.create_context().output_sink
    run_cell("sink.show_message('ask', 'resuming')\nget_ipython().run_cell('1')\ndisplay('end')")
    assert published == ["ask: resuming", "'end'", None]


def test_invalid_value_is_an_error(run_cell, monkeypatch):
    monkeypatch.setenv("NBCHECKPOINT_STATUS", "silent")
    assert "'silent' is not a choice. Use normal or quiet." in run_cell(FIT_CELL)
