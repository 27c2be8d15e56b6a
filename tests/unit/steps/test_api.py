"""The functions of `nbcheckpoint.api`, through the names that the package exports."""

import datetime
import inspect
import math
import pickle
from pathlib import Path

import pytest

import nbcheckpoint
from nbcheckpoint import CheckpointError
from nbcheckpoint.storage.catalog import list_rows


def test_package_exports_resolve_and_map_is_not_star_imported():
    namespace = {}
    exec("from nbcheckpoint import *", namespace)
    assert namespace.keys() - {"__builtins__"} == set(nbcheckpoint.__all__)
    assert "map" not in namespace
    for name in [*nbcheckpoint.__all__, "map"]:
        value = getattr(nbcheckpoint, name)
        assert name in dir(nbcheckpoint)
        assert pickle.loads(pickle.dumps(value)) is value


@pytest.mark.parametrize("name", ["save", "load", "spend", "step", "map", "migration", "Pipeline"])
def test_docstring_names_every_parameter(name):
    function = getattr(nbcheckpoint, name)
    for parameter in inspect.signature(function).parameters:
        assert f"{parameter}:" in function.__doc__ or f"`{parameter}`" in function.__doc__


def test_load_takes_a_name_or_a_version_id(main):
    nbcheckpoint.save("run", labels=[1])
    nbcheckpoint.save("run", labels=[2])
    (row,) = list_rows(main.store)
    assert nbcheckpoint.load("run") == {"labels": [2]}
    assert nbcheckpoint.load(row.versions[-1].id) == {"labels": [1]}


def test_save_warns_of_a_value_that_it_omits(main):
    with pytest.warns(UserWarning, match="run: not saved: `rows`"):
        nbcheckpoint.save("run", count=1, rows=(row for row in "ab"))
    assert nbcheckpoint.load("run") == {"count": 1}


def test_step_normalizes_its_options(main):
    decorator = nbcheckpoint.step(
        version=2, expires=datetime.timedelta(minutes=1), ignore=iter("ab"), depends=Path("in")
    )
    assert decorator(abs).__step__ == (abs, (2, 60.0, ("a", "b"), ("in",), False, None, None))


def test_step_and_its_decorator_can_be_saved(main):
    main.run("""
        cached = step(version=2)
        @cached
        def double(number): return work(number) or number * 2
        double(1)
        nbcheckpoint.save("code", cached=cached, double=double)
        del cached, double
        globals().update(nbcheckpoint.load("code"))
    """)
    assert main.run("double(1), double(2)") == [2]
    assert main.evaluate("cached(abs).__step__[1][0]") == 2


@pytest.mark.parametrize(
    ("call_api", "expected"),
    [
        (lambda: nbcheckpoint.save("run"), "Name each value"),
        (lambda: nbcheckpoint.save("run", **{"a b": 1}), "Name each value"),
        (lambda: nbcheckpoint.spend(-1), "dollars must be finite and non-negative, got -1"),
        (lambda: nbcheckpoint.spend(math.nan), "got nan"),
        (lambda: nbcheckpoint.step(version=True), "version must be a positive integer, got True"),
        (lambda: nbcheckpoint.step(int), "@step takes a function, not a type"),
        (lambda: nbcheckpoint.migration("run", 0), "from_version must be a positive integer"),
        (lambda: nbcheckpoint.migration("run")(1), "must be a plain function"),
        (lambda: nbcheckpoint.map(abs, [1], n_jobs=1.5), "n_jobs is 1.5"),
    ],
)
def test_invalid_argument_is_rejected(call_api, expected):
    with pytest.raises(CheckpointError, match=expected):
        call_api()
