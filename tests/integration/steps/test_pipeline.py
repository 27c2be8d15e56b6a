"""Pipelines, and migrations between versions."""

import pytest

PIPELINE_SCRIPT = """
    def transcribe(results): return work("transcribe") or "text"
    @step(ignore="clock")
    def classify(results): return work("classify") or [len(results), clock * 0]
    def summarise(results): return work("summarise") or results["transcribe"] + open("style").read()
    clock = os.getpid()
    pipeline = nbcheckpoint.Pipeline("meeting", [transcribe, classify, summarise], keep={keep})
    try: y = pipeline.run()
    except nbcheckpoint.PipelineError as error: y = error.step, error.results, type(error.__cause__).__name__
"""
STEP_NAMES = ["transcribe", "classify", "summarise"]
EXPECTED_RESULTS = {"transcribe": "text", "classify": [1, 0], "summarise": "text!"}


@pytest.mark.parametrize("step_index", range(3))
def test_killed_pipeline_resumes_at_the_interrupted_step(script, step_index):
    script.write_file("style", "!")
    assert (
        script.try_script(
            PIPELINE_SCRIPT.format(keep=True), kill_at=STEP_NAMES[step_index]
        ).returncode
        == -9
    )
    result = script(PIPELINE_SCRIPT.format(keep=True))
    assert (result.work, result.y) == (STEP_NAMES[step_index:], EXPECTED_RESULTS)


def test_intermediate_results_are_kept_until_the_pipeline_succeeds(script):
    code = PIPELINE_SCRIPT.format(keep=False)
    assert script(code).y == (
        "summarise",
        {"transcribe": "text", "classify": [1, 0]},
        "FileNotFoundError",
    )
    assert list(script.list_rows()) == ["meeting/transcribe", "meeting/classify"]
    script.write_file("style", "!")
    result = script(code)
    assert (result.work, result.y, script.list_rows()) == (["summarise"], EXPECTED_RESULTS, {})


def test_failure_in_a_map_names_the_item(script):
    result = script("""
        def look_up(results): return nbcheckpoint.map(lambda key: {1: 0}[key], [1, 2])
        try: nbcheckpoint.Pipeline("p", [look_up]).run()
        except nbcheckpoint.PipelineError as error: y = str(error)
    """)
    assert result.y == "p: look_up failed (KeyError: 2). In look_up.<lambda>, at item 2 of 2, 2."


def test_changed_step_and_its_dependents_run_again(script):
    script.write_file("style", "!")
    script(code := PIPELINE_SCRIPT.format(keep=True))
    assert script(code.replace('or "text"', 'or "TEXT".lower()')).work == ["transcribe"]
    assert script(code.replace('or "text"', 'or "new"')).work == STEP_NAMES
    script.run_cli("invalidate", "meeting/classify")
    assert script(code).work == ["classify"]
    script.run_cli("invalidate", "meeting")
    assert script(code).work == STEP_NAMES


VERSION_1 = "k = 10\n@step\ndef score(x): return work(x) or x * k + int(open('offset').read())\nscore(1), score(2)"
VERSION_3 = """
    k = 10
    @step(version=3)
    def score(x, unit="pt"): return work(x) or {"score": [x * k + int(open("offset").read())]}
"""
MIGRATIONS = """
    @nbcheckpoint.migration("score", from_version=1)
    def to_list(old): return [old]
    @nbcheckpoint.migration("score", from_version=2)
    def to_dict(old): return {"score": old}
"""


def test_step_results_are_migrated_across_several_versions(script):
    script.write_file("offset", "0")
    script(VERSION_1)
    failed = script.try_script(VERSION_3, MIGRATIONS.replace("[old]", "old / 0"), "score(1)")
    assert (failed.work, "the migration from version 1 failed" in failed.stderr) == ([], True)
    assert script(VERSION_3, MIGRATIONS.replace("[old]", "[-old]"), "y = score(1)").y == {
        "score": [-10]
    }
    result = script(VERSION_3, MIGRATIONS, "y = score(1), score(3)")
    assert (result.work, result.y) == (["3"], ({"score": [10]}, {"score": [30]}))
    assert script(VERSION_3, "score(1)").work == []

    assert script(VERSION_3.replace("k = 10", "k = 20"), MIGRATIONS, "score(2)").work == ["2"]
    script.write_file("offset", "5")
    assert script(VERSION_3, MIGRATIONS, "y = score(1)").y == {"score": [15]}
    script.write_file("offset", "0")
    assert script(VERSION_3.replace("x * k", "-x * k"), MIGRATIONS, "y = score(2)").y == {
        "score": [-20]
    }
