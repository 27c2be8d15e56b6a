import pytest

from nbcheckpoint.errors import ReasonCode
from nbcheckpoint.serialization.bytecode import NameReference
from nbcheckpoint.serialization.object_graph import ObjectGraph
from nbcheckpoint.serialization.scopes import Scopes
from nbcheckpoint.serialization.secrets import SecretRegistry
from nbcheckpoint.steps.context import get_step_context
from nbcheckpoint.steps.resolver import InstanceGraph, SharedInputs
from nbcheckpoint.tracking.inputs import InputKey, InputKind


@pytest.fixture
def resolver(main):
    return get_step_context().create_resolver(ignore=("client",))


def compute_key(resolver, **arguments):
    resolver.set_arguments(arguments, arguments)
    return resolver.compute_call_key()


def test_key_depends_on_names_values_and_types(resolver):
    cases = [{"a": 1}, {"b": 1}, {"a": 2}, {"a": 1.0}, {"a": True}, {"a": [1]}, {"a": {1}}]
    keys = [compute_key(resolver, **arguments) for arguments in cases]
    assert len(set(keys)) == len(cases)
    assert compute_key(resolver, a=[1]) == keys[5]


def test_key_depends_on_aliasing_inside_an_argument(resolver):
    row = [0]
    assert compute_key(resolver, rows=[row, row]) != compute_key(resolver, rows=[[0], [0]])


def test_arguments_that_share_an_object_are_not_isolated(main, resolver):
    main.run("table = [[0]]")
    resolver.get_graph("table")
    row = [0]
    compute_key(resolver, first=row, second=[0])
    assert resolver.are_arguments_isolated()
    compute_key(resolver, first=row, second=row)
    assert not resolver.are_arguments_isolated()
    compute_key(resolver, first=main.evaluate("table[0]"))
    assert not resolver.are_arguments_isolated()


def test_unreadable_argument_is_reported_for_its_call_only(resolver):
    compute_key(resolver, rows=(row for row in "ab"))
    assert resolver.unreadable_reason.code is ReasonCode.UNREADABLE_INPUT
    assert "`rows`" in resolver.unreadable_reason.message
    compute_key(resolver, rows="ab")
    assert resolver.unreadable_reason is None


def test_ignored_variable_is_not_traversed(main, resolver):
    main.run("client = [1]")
    assert resolver.get_graph("client").root is None


def test_digest_override_takes_precedence(resolver):
    key = InputKey(InputKind.FILE, "data.csv")
    resolver.digest_overrides[key] = "from a worker"
    assert resolver.compute_digest(key) == "from a worker"


def share_value(value, traversal_seconds=1.0):
    shared_inputs = SharedInputs()
    shared_inputs.add_if_expensive(ObjectGraph(value, SecretRegistry({})), traversal_seconds)
    return shared_inputs


def record_call(shared_inputs, call_key, value, *, has_mutated_inputs=False):
    graphs = [shared_inputs.get_graph(value)]
    shared_inputs.record_call(call_key, graphs, has_mutated_inputs=has_mutated_inputs)


def test_named_class_is_a_reference_until_its_name_is_rebound(main):
    main.run("class Point: pass\npoint = Point()")
    arguments = main.namespace["point"], Scopes(main.namespace), SecretRegistry({})
    graph = InstanceGraph(*arguments)
    old_class = main.namespace["Point"]
    assert graph.read_references == {NameReference("__main__", ("Point",))}
    assert graph.get_node_index(old_class) is None
    assert graph.record_shallow_state()
    assert graph.is_shallow_state_unchanged()

    main.run("class Point: pass")
    assert not graph.is_shallow_state_unchanged()
    assert InstanceGraph(*arguments).get_node_index(old_class) is not None


def test_cheap_input_is_not_shared():
    rows = [1]
    assert share_value(rows, traversal_seconds=0.0).get_graph(rows) is None


def test_input_that_the_first_call_mutates_is_not_shared():
    rows = [1]
    shared_inputs = share_value(rows)
    record_call(shared_inputs, b"first", rows, has_mutated_inputs=True)
    assert shared_inputs.get_graph(rows) is None


def test_late_mutation_invalidates_the_calls_since_the_last_check():
    rows = [1]
    shared_inputs = share_value(rows)
    record_call(shared_inputs, b"first", rows)
    record_call(shared_inputs, b"second", rows)
    assert shared_inputs.find_invalid_calls() == []
    record_call(shared_inputs, b"third", rows)
    rows.append(2)
    assert not shared_inputs.is_check_due()
    assert shared_inputs.find_invalid_calls() == [b"third"]
    assert shared_inputs.get_graph(rows) is None


def test_only_unverified_graphs_are_discarded():
    verified, unverified = [1], [2]
    shared_inputs = share_value(verified)
    record_call(shared_inputs, None, verified)
    shared_inputs.add_if_expensive(ObjectGraph(unverified, SecretRegistry({})), 1.0)
    shared_inputs.discard_unverified_graphs()
    assert shared_inputs.get_graph(verified).root is verified
    assert shared_inputs.get_graph(unverified) is None
