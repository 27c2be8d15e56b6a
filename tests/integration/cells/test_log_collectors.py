"""A hit adds its messages to a collecting handler that the cell reaches through `logging` alone."""

import pytest
from kernel_pair import RerunCase

# The kernels are shared, so each case replaces the handlers of the last one.
SETUP = """
import io, logging
{}
logging.getLogger('collected').handlers[:] = [{}]
logging.getLogger('collected').propagate = False
"""
BODY = "logging.getLogger('collected').warning('a')"
COLLECTOR = """
class Collector(logging.Handler):
    def __init__(self): super().__init__(); self.messages = []
    def emit(self, record): self.messages.append(record.getMessage())
"""
APPENDER = """
messages = []
class Appender(logging.Handler):
    def emit(self, record): messages.append(record.getMessage())
"""
HIT_CASES = {
    "stream": ("stream = io.StringIO()", "logging.StreamHandler(stream)", "stream.getvalue()"),
    "attribute": (f"{COLLECTOR}handler = Collector()", "handler", "handler.messages"),
    "global": (APPENDER, "Appender()", "messages"),
}


@pytest.mark.parametrize(("setup", "handler", "expression"), HIT_CASES.values(), ids=HIT_CASES)
def test_hit_repeats_the_collected_messages(kernels, setup, handler, expression):
    kernels.assert_hits(RerunCase(SETUP.format(setup, handler), BODY, expression))


def test_handler_that_is_added_later_gets_the_messages(kernels):
    setup, handler, expression = HIT_CASES["stream"]
    first, second = (SETUP.format(setup, handlers) for handlers in ("", handler))
    kernels.assert_misses(RerunCase(first, BODY, expression, second))


def test_cell_that_changes_a_custom_handler_or_filter_runs(kernels):
    body = "logging.getLogger('collected').addFilter(lambda record: False)"
    expression = "len(logging.getLogger('collected').filters)"
    case = RerunCase(SETUP.format("", ""), body, expression, reason="cannot be saved")
    kernels.assert_misses(case, same_value=True)


def test_hit_of_a_step_repeats_the_collected_messages(kernels):
    setup, handler, expression = HIT_CASES["stream"]
    directory = kernels.create_directory()
    for kernel, expected_work in ((kernels.first, ["1"]), (kernels.second, [])):
        kernels.reset(kernel, directory)
        kernel.run(f"{SETUP.format(setup, handler)}import nbcheckpoint")
        kernel.run(f"@nbcheckpoint.step\ndef log_message(n): work(n); {BODY}")
        assert kernel.run("log_message(1)").work == expected_work
        assert kernel.evaluate(expression) == "a\n"


def test_cell_runs_if_no_variable_holds_the_messages(kernels):
    expression = "logging.getLogger('collected').handlers[0].messages"
    reason = "assign that handler to a variable"
    case = RerunCase(SETUP.format(COLLECTOR, "Collector()"), BODY, expression, reason=reason)
    kernels.assert_misses(case, same_value=True)
