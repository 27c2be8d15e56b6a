import importlib
import sys

from nbcheckpoint.serialization.bytecode import ImportStatement, NameReference
from nbcheckpoint.serialization.scopes import Scopes
from nbcheckpoint.tracking import reachability
from nbcheckpoint.tracking.reachability import ReachableVariables, make_notebook_references


def test_attribute_of_a_local_module_reaches_only_that_variable(namespace, write_module):
    write_module("reached_module", "a = b = 1")
    namespace["m"] = importlib.import_module("reached_module")
    reachable = ReachableVariables(Scopes(namespace), lambda _: (), lambda *_: None)
    reachable.follow(make_notebook_references([("m", "a")]))
    assert reachable.variable_names == {"reached_module.a"}
    reachable.follow(make_notebook_references([("m",)]))
    assert reachable.variable_names == {"reached_module.a", "reached_module.b"}


def test_shell_variable_reaches_everything(namespace):
    namespace.update({"_": [1], "x": 1})
    scopes = Scopes(namespace, lambda name: name == "_")
    reachable = ReachableVariables(scopes, lambda _: (), lambda *_: None)
    reachable.follow(make_notebook_references([("_",)]))
    assert reachable.variable_names == {"x"}


def test_lazy_import_is_awaited_and_not_resolved(namespace, write_module):
    write_module("awaited_module", "a = 1")
    exec("lazy import awaited_module", namespace)
    awaited = {}
    reachable = ReachableVariables(Scopes(namespace), lambda _: (), awaited.__setitem__)
    reachable.follow(make_notebook_references([("awaited_module", "a")]))
    assert "awaited_module" not in sys.modules
    importlib.import_module("awaited_module")
    reachable.follow_again(awaited["awaited_module"])
    assert "awaited_module.a" in reachable.variable_names


def test_graphs_follow_cycles_and_the_sources_of_unreadable_values(namespace, resolver):
    exec("rows = [1]; unused = 1; items = (r for r in rows)\ndef f(): return f, items", namespace)
    graphs = reachability.build_reachable_graphs(
        [("f",)], resolver.scopes, resolver.secrets, {"items": [("rows",)]}.__getitem__
    )
    assert graphs.keys() == {"f", "items", "rows"}


def test_only_imports_from_user_modules_are_references():
    def list_references(*fields):
        return reachability.list_imported_references(ImportStatement(*fields), "", ("*",))

    assert list_references("__main__", 0, ()) == [NameReference("__main__", ("*",))]
    assert list_references("json", 0, ("dumps",)) == []
    assert list_references("sibling", 1, ("x",)) == []
