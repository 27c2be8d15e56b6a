import json

from nbcheckpoint.resume.state import (
    FrameState,
    LoopState,
    OpenFileState,
    ProgressBarState,
    ResumeState,
    StatelessObjectState,
    get_comprehension_target,
    make_accumulator_value_name,
)
from nbcheckpoint.tracking.inputs import InputKey, InputKind

STORED_LOOP = {
    "count": 3,
    "total": 4,
    "replayed": True,
    "witness": "ab",
    "milestones": ["cd"],
    "random": {},
}
STORED_FRAME = {
    "marker": 0,
    "anchors": ["after 1"],
    "statements": ["ef"],
    "passed": [0],
    "loops": [STORED_LOOP],
}
STORED_RUN = {
    "stateless": {
        "file": {"path": "log", "at": 7, "writes": True},
        "bar": {"bar": None},
        "client": {"fingerprint": "12"},
    },
    "writing_lines": [2],
    "random": {"random": [1]},
    "forced": True,
    "named": ["file:data.csv"],
    "listings": {"listing:.": "34"},
    "appended": {"log": [7, "56"]},
    "logged": 1,
    "sizes": {"items": 2},
    "changes": {"totals": [[1, False]]},
    "before_nan": "aaaaaaaaaa",
    "outputs": 0,
    "end_of_loop": "bbbbbbbbbb",
}


def test_flat_fields_of_formats_1_to_3_are_one_frame():
    state = ResumeState.from_json(STORED_FRAME | STORED_RUN)
    loop = LoopState(3, 4, True, "ab", ["cd"], {})
    assert state.frames == [FrameState(0, ["after 1"], ["ef"], [0], [loop])]
    assert state.resources == {
        "file": OpenFileState("log", 7, True),
        "bar": ProgressBarState(None),
        "client": StatelessObjectState("12"),
    }
    assert state.named_files == [InputKey(InputKind.FILE, "data.csv")]
    assert state.changed_nodes["totals"][0].node_index == 1
    assert state.writable_paths == ["log"]


def test_stack_of_frames_round_trips_with_the_stored_spellings():
    frames = [{"function": "", **STORED_FRAME}, {"function": "train", **STORED_FRAME}]
    stored = {"frames": frames, **STORED_RUN}
    state = ResumeState.from_json(stored)
    assert len(state.loops) == 2
    assert json.loads(json.dumps(state.to_json())) == stored


def test_empty_state_stores_nothing():
    assert ResumeState.from_json({}).to_json() == {}


def test_value_name_of_an_accumulator_yields_its_target():
    value_name = make_accumulator_value_name("__nbcheckpoint_part_labels__")
    assert value_name == "<part __nbcheckpoint_part_labels__>"
    assert get_comprehension_target(value_name) == "labels"
    assert get_comprehension_target("<iterator 0>") is None
