import pickle

import pytest

from nbcheckpoint import CheckpointError, Pipeline, PipelineError
from nbcheckpoint.storage.catalog import list_rows

STEPS = """
    def transcribe(results): return work("transcribe") or "text"
    def summarise(results): return work("summarise") or results["transcribe"] + suffix
"""


@pytest.mark.parametrize("keep", [True, False])
def test_pipeline_continues_at_the_failed_step(main, keep):
    main.run(STEPS)
    main.run(f"pipeline = nbcheckpoint.Pipeline('meeting', [transcribe, summarise], keep={keep})")
    with pytest.raises(PipelineError, match="Running it again skips transcribe") as error:
        main.run("pipeline.run()")
    assert (error.value.step, error.value.results) == ("summarise", {"transcribe": "text"})
    assert isinstance(error.value.__cause__, NameError)

    assert main.run("suffix = '!'\nresults = pipeline.run()") == ["summarise"]
    assert main.namespace["results"] == {"transcribe": "text", "summarise": "text!"}
    expected_names = {"meeting/transcribe", "meeting/summarise"} if keep else set()
    assert {row.name for row in list_rows(main.store)} == expected_names


def test_duplicate_step_names_are_rejected():
    with pytest.raises(CheckpointError, match="two steps are named abs"):
        Pipeline("meeting", [abs, abs])


def test_pipeline_has_only_its_stored_attributes():
    assert vars(Pipeline("meeting", [abs])) == {"name": "meeting", "steps": [abs], "keep": True}


def test_error_can_be_pickled():
    error = pickle.loads(pickle.dumps(PipelineError("failed", "summarise", {"first": 1})))
    assert (str(error), error.step, error.results) == ("failed", "summarise", {"first": 1})
