from types import SimpleNamespace

from nbcheckpoint.notebook.display import StatusLine
from nbcheckpoint.notebook.status_warnings import collect_status_warnings


def create_status_line(name="fit"):
    """Return a status line, and the list of the (bundle, update) pairs that it publishes."""
    published = []

    def publish(bundle, metadata, transient, update):
        published.append((bundle, update))

    return StatusLine(
        SimpleNamespace(display_pub=SimpleNamespace(publish=publish), meta={}), name
    ), published


def test_warning_and_progress_are_appended_until_removed():
    line, published = create_status_line()
    line.set_warning("topic", "slow")
    line.show_message("running")
    line.set_progress("40%")
    line.set_warning("topic", "")
    line.reset_display()
    line.show_message("saved")
    assert [(bundle["text/plain"], update) for bundle, update in published] == [
        ("fit: running; slow", False),
        ("fit: running; slow; 40%", True),
        ("fit: running; 40%", True),
        ("fit: saved; 40%", False),
    ]


def test_text_is_escaped():
    line, published = create_status_line("<i>")
    line.show_message("`<b>` costs $1")
    expected = "<b>&lt;i&gt;</b>: <code>&lt;b&gt;</code> costs <span>$</span>1"
    assert expected in published[0][0]["text/html"]


def test_only_warnings_inside_the_block_are_collected():
    line, _ = create_status_line()
    with collect_status_warnings() as warnings:
        line.show_message("saved")
        line.show_warning("failed")
    line.show_warning("later")
    assert warnings == ["fit: failed"]
