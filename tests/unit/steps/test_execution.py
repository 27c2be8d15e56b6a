import pytest

from nbcheckpoint.serialization.scopes import FUNCTION_ARGUMENT
from nbcheckpoint.steps.context import get_step_context
from nbcheckpoint.steps.definition import Step, StepOptions
from nbcheckpoint.steps.execution import CallExecution, WorkerReport
from nbcheckpoint.tracking.inputs import InputKey, InputKind, make_variable_key


def create_execution(function):
    context = get_step_context()
    resolver = context.create_resolver()
    resolver.set_arguments({FUNCTION_ARGUMENT: function}, ())
    return CallExecution(context.create_request(Step(function, StepOptions())), resolver)


def test_execution_records_inputs_output_and_cost(main):
    main.run("""
        import os
        def ask(): print(os.environ.get("MODEL")); nbcheckpoint.spend(0.25)
    """)
    execution = create_execution(main.namespace["ask"])
    with execution:
        main.run("ask()")
    assert InputKey(InputKind.ENVIRONMENT, "MODEL") in execution.collect_dependencies().inputs
    assert [output["text"] for output in execution.recording.get_outputs()] == ["None\n"]
    assert execution.dollars == 0.25
    assert not execution.has_no_events()


def test_worker_report_adds_its_files_and_its_differing_variables(main):
    main.run("rate = 1\ndef scale(): return rate")
    execution = create_execution(main.namespace["scale"])
    worker_inputs = {InputKey(InputKind.FILE, "weights"): "1", make_variable_key("rate"): "other"}
    report = WorkerReport(worker_inputs, [], ["the network"], {}, [], 1.0, 0.0, {})
    dependencies = execution.merge_worker_report(report)
    assert worker_inputs.items() <= dependencies.inputs.items()
    assert dependencies.untracked_resources == ["the network"]
    assert execution.inputs_differing_in_worker == [make_variable_key("rate")]


def test_mutation_during_concurrent_tasks_is_not_cached(main):
    code = """
        import asyncio
        seen = []
        @step
        async def append(value):
            await asyncio.sleep(0)
            seen.append(work(value))
        async def append_both(): await asyncio.gather(append(1), append(2))
        asyncio.run(append_both())
    """
    for _ in range(2):
        with pytest.warns(UserWarning, match=r'add ignore=\["seen"\]'):
            assert main.run(code) == [1, 2]
