import importlib
import pkgutil
from contextlib import closing

import pytest

from nbcheckpoint.errors import ReasonCode
from nbcheckpoint.serialization.bytecode import ImportStatement, analyze_code
from nbcheckpoint.serialization.saved_state import ImportSource
from nbcheckpoint.tracking.dispatcher import ProcessSubscription
from nbcheckpoint.tracking.variables import StatementEffects, VariableTracker


def analyze_source(source):
    return analyze_code(compile(source, "<cell>", "exec"), True)


@pytest.fixture
def create_tracker(resolver, file_tracker):
    return lambda: VariableTracker(resolver, ProcessSubscription(), file_tracker)


def test_variable_that_was_assigned_first_is_not_an_input(create_tracker, namespace):
    namespace.update(a=1, b=2)
    tracker = create_tracker()
    tracker.record_statement(StatementEffects({"a"}, upcoming=analyze_source("a + b")))
    assert list(tracker.read_graphs) == ["b"]


def test_body_of_a_definition_is_followed_only_when_it_is_read(create_tracker, namespace):
    namespace["rate"] = 1
    tracker = create_tracker()
    tracker.record_statement(StatementEffects({"f"}, deferred={"f": analyze_source("rate")}))
    assert not tracker.read_graphs
    tracker.record_statement(StatementEffects(upcoming=analyze_source("f()")))
    assert list(tracker.read_graphs) == ["rate"]


def test_preparation_keeps_the_initial_value_but_records_no_read(
    create_tracker, namespace, resolver
):
    namespace["x"] = [1]
    effects = StatementEffects(upcoming=analyze_source("x"))
    tracker = create_tracker()
    tracker.prepare_inputs([(effects, set())])
    assert not tracker.read_graphs
    namespace["x"].append(2)
    tracker.record_statement(effects)
    assert tracker.read_graphs["x"].fingerprint == resolver.compute_fingerprint([1])


def test_input_that_is_found_after_its_mutation_is_uncacheable(create_tracker, namespace):
    shared = []
    namespace.update(a=[shared], b=[shared])
    tracker = create_tracker()
    tracker.record_statement(StatementEffects(upcoming=analyze_source("a")))
    shared.append(1)
    tracker.record_name_lookup("b")
    assert tracker.uncacheable_reason.code is ReasonCode.CHANGED_INPUT


def test_from_import_reads_one_variable_of_a_local_module(create_tracker, namespace, write_module):
    write_module("settings_module", "rate = [1]; other = 2")
    tracker = create_tracker()
    namespace["r"] = importlib.import_module("settings_module").rate
    bindings = {"r": ImportSource("settings_module", "rate")}
    statement = ImportStatement("settings_module", 0, ("rate",))
    tracker.record_statement(StatementEffects({"r"}, [(statement, bindings)]))
    assert list(tracker.read_graphs) == ["settings_module.rate"]
    assert tracker.get_imported_variables() == bindings
    namespace["r"] = [1]
    assert tracker.get_imported_variables() == {}


@pytest.fixture
def observe_imports(resolver, file_tracker):
    """Return a function that calls its argument, and returns the variables that became inputs."""

    def observe(function):
        with closing(ProcessSubscription()) as subscription:
            tracker = VariableTracker(resolver, subscription, file_tracker)
            subscription.start(tracker.create_hooks(), {})
            function()
        return list(tracker.read_graphs)

    return observe


@pytest.mark.parametrize("is_imported", [False, True])
def test_local_module_that_a_library_loads_by_name_is_an_input(
    observe_imports, write_module, is_imported
):
    write_module("plugin_module", "rate = 2")
    if is_imported:
        importlib.import_module("plugin_module")
    names = observe_imports(lambda: pkgutil.resolve_name("plugin_module:rate"))
    assert names == ["plugin_module.rate"]


def test_import_module_is_observed_under_a_name_from_before_the_run(observe_imports, write_module):
    write_module("plugin_module", "rate = 2")
    import_module = importlib.import_module
    assert observe_imports(lambda: import_module("plugin_module")) == ["plugin_module.rate"]


@pytest.mark.parametrize("target", ["__main__:rate", "__main__.rate"])
def test_variable_that_a_library_loads_by_name_is_an_input(observe_imports, namespace, target):
    namespace.update(rate=2, other=3)
    assert observe_imports(lambda: pkgutil.resolve_name(target)) == ["rate"]
