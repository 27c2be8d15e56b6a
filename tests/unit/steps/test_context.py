from nbcheckpoint.cache.context import run_cell_end_callbacks
from nbcheckpoint.steps.context import claim_notice, get_step_context
from nbcheckpoint.steps.definition import Step, StepOptions


def test_context_is_replaced_when_a_setting_changes(main, monkeypatch):
    assert not get_step_context().is_disabled
    monkeypatch.setenv("NBCHECKPOINT_DISABLE", "1")
    assert get_step_context().is_disabled


def test_end_of_a_cell_resets_the_context_and_the_notices(main):
    context = get_step_context()
    assert [claim_notice("ask"), claim_notice("ask"), claim_notice("other")] == [True, False, True]
    run_cell_end_callbacks()
    assert get_step_context() is not context
    assert claim_notice("ask")


def test_series_separates_modules_and_lambdas_but_not_edits(main):
    def get_series(code, module_name="__main__"):
        namespace = {"__name__": module_name}
        exec(code, namespace)
        step = Step(namespace["load"], StepOptions())
        return get_step_context().create_request(step).destination.series

    original = get_series("def load(): return 1")
    assert get_series("def load(): return 2") == original
    assert get_series("def load(): return 1", "__mp_main__") == original
    assert get_series("def load(): return 1", "other") != original
    assert get_series("load = lambda: 1") != get_series("load = lambda: 2")
