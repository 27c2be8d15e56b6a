from nbcheckpoint.remote.warning_queue import add_warning, collect_warnings, emit_warnings


def test_warnings_are_rate_limited_by_topic_unless_forced(emitted_warnings):
    add_warning("a", "first")
    add_warning("a", "repeated")
    add_warning("b", "other topic")
    add_warning("a", "forced", force=True)
    assert emitted_warnings == []
    emit_warnings()
    assert emitted_warnings == ["first", "other topic", "forced"]


def test_collected_warnings_include_those_still_queued_on_exit(emitted_warnings):
    add_warning("a", "earlier")
    with collect_warnings() as messages:
        add_warning("b", "inside")
    assert messages == emitted_warnings == ["earlier", "inside"]
