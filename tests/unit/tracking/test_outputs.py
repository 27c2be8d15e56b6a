import sys
from contextlib import closing

from nbcheckpoint.tracking import outputs
from nbcheckpoint.tracking.hooks import suspend_tracking
from nbcheckpoint.tracking.outputs import OutputMethod, OutputRecording, OutputSink


class Stream:
    def __init__(self):
        self.text = ""

    def write(self, text):
        self.text += text


def get_texts(recording):
    return [output["text"] for output in recording.get_outputs()]


def test_stream_text_is_joined_up_to_a_boundary():
    recording = OutputRecording()
    recording.record_stream("stdout", "1%\r")
    recording.record_stream("stdout", "2%\n")
    assert recording.mark_boundary() == 1
    recording.record_stream("stdout", "done")
    assert get_texts(recording) == ["2%\n", "done"]


def test_deferred_clear_waits_for_the_next_output():
    recording = OutputRecording()
    recording.record_stream("stdout", "old")
    recording.record_clear(wait=True)
    assert get_texts(recording) == ["old"]
    recording.record_stream("stdout", "new")
    assert get_texts(recording) == ["new"]


def test_display_update_replaces_the_data():
    recording = OutputRecording()
    recording.record_display({"text/plain": "old"}, transient={"display_id": "a"})
    recording.record_display({"image/png": b"\0"}, transient={"display_id": "a"}, update=True)
    expected = {"output_type": "display_data", "data": {"image/png": "AA=="}, "metadata": {}}
    assert recording.get_outputs() == [expected]


def test_shared_interceptor_lasts_until_its_last_user_closes():
    stream, recording = Stream(), OutputRecording()
    methods = [
        OutputMethod(stream, "write", lambda target, text: target.record_stream("stdout", text))
    ]
    get_recordings = [recording].copy
    first = outputs.intercept_outputs(methods, get_recordings)
    with closing(outputs.intercept_outputs(methods, get_recordings)):
        stream.write("a")
        first.close()
        first.close()
        stream.write("b")
        with suspend_tracking():
            stream.write("c")
    stream.write("d")
    assert get_texts(recording) == ["ab"]
    assert vars(stream) == {"text": "abcd"}


def test_discarded_output_is_not_written():
    stream = Stream()
    with outputs.discard_output(stream):
        retained_write = stream.write
        stream.write("a")
    retained_write("b")
    assert stream.text == "b"


def test_sink_replays_what_was_recorded(capsys):
    sink, recording = OutputSink(), OutputRecording()
    with closing(outputs.intercept_outputs(sink.list_output_methods(), [recording].copy)):
        print("a")
        print("b", file=sys.stderr)
    sink.replay_outputs(recording.get_outputs())
    assert tuple(capsys.readouterr()) == ("a\na\n", "b\nb\n")
