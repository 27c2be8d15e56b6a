"""A store that 0.3.0 wrote on Python 3.13 loads completely. See `fixture_cells.py`."""

import pickletools
import re

import pytest

from nbcheckpoint.serialization.old_formats import find_replacement
from tests.data import fixture_cells as cells
from tests.data.fixture_checks import DATA_DIRECTORY, assert_expressions, open_store

STORE = DATA_DIRECTORY / "format_3"
PICKLE_HEADER = b"\x80\x05\x95"  # PROTO 5, FRAME

STORED_NAMES = {
    "state.rebuild": "used_definition own_definition fill_definition set_position make_function fill_function make_cell",
    "state.containers": "fill_list fill_set fill_dict fill_special_dict fill_instance EmptySlot",
    "state.adapter": "set_reduced_state refill recast forget",
    "state.memory": "view read_only",
    "state.subclasses": "new fill",
    "state.iterators": "continue_dict continue_bar",
    "state.scopes": "UNBOUND",
    "state.secrets": "MissingSecret",
    "state.adapters.definitions": "set_class_attributes set_enum_attributes set_cell with_cache",
    "state.adapters.standard": "fill_buffer make_exception refill_mapping make_reference match_again closed closed_file",
    "state.adapters.handles": "close finished_future set_per_thread new_lock",
    "state.adapters.libraries": "new_figure repaint",
    "state.adapters.for_numpy": "fill as_subclass map_again",
    "state.adapters.for_pandas": "take_over",
    "state.adapters.for_polars": "take_over make_series join_series",
    "state.adapters.for_torch": "make_tensor make_result set_extras fill fill_memory become parametrize_again set_generator",
    "engine.steps.pipeline": "Pipeline PipelineError",
    "engine.migrating": "MigrationError",
    "errors": "CheckpointError Stop CheckpointPaused RequirementFailed DamagedError ReplacedError UntrustedError NewerFormatError RemoteError",
    "api": "save load spend",
    "functions": "step map migration",
    "notebook.extension": "load_ipython_extension unload_ipython_extension",
}
STEP_WRAPPER_STRINGS = {
    *("nbcheckpoint.engine.steps.invoking", "look_up", "steps", "of", "__step__", "result"),
    *("wrap.<locals>.remembered", "wrap.<locals>.remembered_coroutine"),
}

FUNCTIONS = {
    "square(3), increment(1), decrement(1), curried(1)(2)": (9, 2, 0, 12),
    "[operation(7) for operation in operations.values()]": [-7, 5, 70],
    "operations['clamp'](-3), operations['clamp'](7, high=6)": (0, 6),
    "sort_descending([1, 3, 2]), [multiply(5) for multiply in multipliers]": ([3, 2, 1], [10, 15]),
    "add_three(4), make_adder(10)(20)(30), factorial(5)": (7, 60, 120),
    "read_counter(), advance_counter()": (1, 2),
    "append_mark('a'), append_mark.__wrapped__('a')": ("aéé", "aé"),
    "append_mark.__name__, append_mark.__doc__": ("append_mark", "Append a mark."),
    "list(count_down(3))": [3, 2, 1],
    "await add_async(1, 2), [item async for item in stream_items(2)]": (3, [0, 1]),
    "__import__('contextlib').ExitStack().enter_context(open_scope('a'))": "A",
    "format_row([1, 2]), format_row.unit": (" 1, 2", "cm"),
    "format_row.__annotations__ == {'values': list[int], 'separator': str, 'width': int | None, 'return': str}": True,
    "get_first([4, 5]), get_first.__annotations__['return'].__name__": (4, "T"),
    "finish_early(log := []), log": ("result", ["closed"]),
    "module_function is __import__('local_module').double, module_closure(3)": (True, 7),
}
CLASSES = {
    "Square(2).describe(), Square.make_unit().size, Square.get_angle()": ("square:4!", 1, 90),
    "Square.Style().get_color(), Square.__bases__ == (Shape,)": ("red", True),
    "sorted(Shape.__abstractmethods__), Shape.__annotations__ == {'sides': int}": (
        ["get_area"],
        True,
    ),
    "Slotted(1).get_double(), Slotted.__slots__": (2, ("x", "y")),
    "repr(Sample(1)), Sample(1) < Sample(2)": ("Sample(weight=1.0, tags=['new'])", True),
    "repr(Config(depth=3)), repr(Pixel(1))": ("Config(rate=0.5, depth=3)", "Pixel(level=1)"),
    "Point(2).get_norm(), Point.__annotations__ == {'x': int, 'y': int}": (2, True),
    "repr(Pair(0)), Pair._make([1, 2])._asdict()": (
        "Pair(left=0, right=9)",
        {"left": 1, "right": 2},
    ),
    "Color(1).get_label(), int(Permission.READ | Permission.WRITE)": ("red", 3),
    "Account(name=' b ', balance='2').get_summary()": "b=2",
    "str(ParseError(1, 2))": "1:2",
}
INSTANCES = {
    "shape.describe(), shape.get_perimeter(), shape.diagonal_squared": ("square:4!", 12, 18),
    "bound_method(), size_getter(), shape.size": (9, 3, 3),
    "slotted.get_double(), hasattr(slotted, 'y'), pixel.level": (8, False, 7),
    "repr(sample), sample == type(sample)(2)": ("Sample(weight=2.0, tags=['new'])", True),
    "repr(config), hash(config) == hash((0.1, 2))": ("Config(rate=0.1, depth=2)", True),
    "__import__('pytest').raises(AttributeError, setattr, config, 'rate', 1).typename": "FrozenInstanceError",
    "point.get_norm(), repr(point._replace(y=1))": (7, "Point(x=3, y=1)"),
    "repr(pair), color.get_label(), permission.name": (
        "Pair(left=1, right=9)",
        "green",
        "READ|WRITE",
    ),
    "account.get_summary(), account.model_dump()": ("a=5", {"name": "a", "balance": 5}),
    "doubling.append(3), list(doubling)": (None, [1, 4, 6]),
    "greeter.greet(), ruler.measure()": ("hello", 8),
    "[shape.get_area() for shape in registry.values()]": [9],
}
# cloudpickle writes these without an error, but does not load them correctly.
CACHED_FUNCTION = {"fibonacci(20), fibonacci.cache_parameters()['maxsize']": (6765, 32)}
SPECIAL_INSTANCES = {
    "str(parse_error), parse_error.line": ("3:7", 3),
    "hasattr(slotted, '__dict__'), hasattr(pixel, '__dict__')": (False, False),
}
# `export` writes each variable to a separate file, so these do not apply to it.
INSTANCE_ALIASES = {
    "registry[config] is shape, bound_method.__self__ is shape": (True, True),
    "setattr(shape, 'size', 5), size_getter(), bound_method()": (None, 5, 25),
    "list(map(type, [shape, slotted, sample, config, pixel])) == [Square, Slotted, Sample, Config, Pixel]": True,
    "list(map(type, [point, pair, account, parse_error, doubling])) == [Point, Pair, Account, ParseError, DoublingList]": True,
    "color is Color.GREEN, type(ruler) is __import__('local_module').Ruler": (True, True),
}
FUNCTION_ALIASES = {
    "advance_counter(), read_counter()": (3, 3),
    "globals().update(SCALE=100), operations['scale'](7)": (None, 700),
}
DEFINITIONS = FUNCTIONS | CACHED_FUNCTION | CLASSES | INSTANCES | SPECIAL_INSTANCES
ALIASES = FUNCTION_ALIASES | INSTANCE_ALIASES

VALUES = {
    "column.tolist(), column.fill(0), grid[1].tolist()": ([1, 5, 9], None, [4, 0, 6, 7]),
    "constant.tolist(), constant.flags.writeable": ([0, 1, 2], False),
    "masked.tolist(), type(mapped).__name__, mapped.tolist()": ([1, None, 3], "memmap", [5, 6, 7]),
    "numbers.append(4), list(list_iterator), list(dict_iterator)": (None, [2, 3, 4], [("b", 2)]),
    "reference() is target, target, match[1], match.span()": (True, {1, 2}, "12", (3, 5)),
    "closed_buffer.closed, closed_file.closed, closed_file.name": (True, True, "mapped.bin"),
    "future.result(0), prices": (42, {"a": 1, "b": 2}),
    "[lock.acquire(False) for lock in locks * 2]": [True, True, False, True],
}
PATCHED_VALUES = {
    "python_version": (3, 13),
    "items, members, counts": ([1, 2], {1, 2}, {"a": 1, "b": 2}),
    "dict(groups), groups['new'], list(queue), queue.maxlen": ({"a": [1]}, [], [1, 2], 3),
    "bytes(buffer), closure_cell.cell_contents": (b"abc", 5),
    "generator.random() == __import__('random').Random(7).random()": True,
    "array.tolist(), cache['key'] is cached, thread_state.user": ([0.0, 5.0, 0.0], True, "a"),
    "'hostmask' in vars(networks[0]), len(networks)": (False, 2),
}
PATCHED_DEFINITIONS = {
    "tally(1), history.append(3), list(history)": (6, None, [1, 4, 6]),
    "record.kept, hasattr(record, 'removed')": (2, False),
    "Settings.limit, Level.LOW.label": (2, "low"),
}
PATCHED_LIBRARY_VALUES = {
    "pandas_frame.to_dict('list')": {"a": [1, 2], "b": [3, 4]},
    "polars_frame['a'].to_list(), image.getpixel((1, 0))": ([9, 2], 200),
    "tensor.tolist(), reshaped.tolist()": ([2.0, 2.0], [[3.0, 3.0]]),
    "torch_generator.initial_seed()": 7,
    "type(lazy_layer).__name__, type(lazy_layer.weight).__name__": ("Linear", "Parameter"),
    "lazy_layer.weight.tolist()": [[2.0, 2.0, 2.0]],
}
LIBRARY_VALUES = {
    "type(network) is Network, network(network.weight).item()": (True, 5.0),
    "Network().weight.tolist(), network.weight.grad.tolist()": ([1.0, 2.0], [3.0, 4.0]),
    "loss.item(), loss.requires_grad, loss.is_leaf": (11.0, True, False),
    "list(normalized.parametrizations), normalized.weight.round().tolist()": (
        ["weight"],
        [[2.0, 2.0]],
    ),
    "table.to_dict('list')": {"a": [1, 2], "b": ["x", "y"]},
    "number_series.name, str(number_series.dtype), number_series.to_list() == [0] * 2**16": (
        "n",
        "Int8",
        True,
    ),
    "text_series.name, text_series.to_list() == ['a'] * 2**16": ("t", True),
    "figure.get_suptitle(), figure.get_size_inches().tolist()": ("title", [2.0, 1.0]),
}
SAVED_STEPS = {
    "make_zeros(2).tolist(), await triple_async(2)": ([0, 0], 6),
    "pipeline.name, pipeline.keep, pipeline.run()": (
        "totals",
        True,
        {"load_rows": [1, 2, 3], "sum_rows": 6},
    ),
}

EXPORTED_VALUES = {
    "grid.sum().item(), column.tolist(), constant.tolist()": (66, [1, 5, 9], [0, 1, 2]),
    "masked.tolist(), mapped.tolist(), target": ([1, None, 3], [5, 6, 7], {1, 2}),
    "numbers, list(list_iterator), prices": ([1, 2, 3], [2, 3], {"a": 1, "b": 2}),
}
EXPORTED_LIBRARY_VALUES = {
    "network(network.weight).item(), Network().weight.tolist()": (5.0, [1.0, 2.0]),
    "loss.item(), table.to_dict('list')": (11.0, {"a": [1, 2], "b": ["x", "y"]}),
    "number_series.to_list() == [0] * 2**16, text_series.to_list() == ['a'] * 2**16": (True, True),
    "figure.get_suptitle()": "title",
}

READ_EXPORT = """
import json, pathlib, joblib, zarr
readers = {".json": lambda path: json.loads(path.read_text()), ".joblib": joblib.load, ".zarr": zarr.load}
for path in pathlib.Path("exported").iterdir():
    try:
        globals()[path.stem.partition("-")[0]] = readers[path.suffix](path)
    except Exception as error:  # The expressions that use the variable fail.
        print(path, repr(error))
"""


def restore_checkpoint(notebook, name=""):
    return notebook.run(f"%checkpoints restore {name} --allow-version-mismatch")


def load_checkpoint(notebook, name):
    notebook.run(
        f"import nbcheckpoint\nglobals().update(nbcheckpoint.load({name!r}, allow_version_mismatch=True))"
    )


def adopt_checkpoint(notebook, name, cell):
    notebook.run(f"%checkpoints adopt {name}")
    return notebook.run(cell)


def iterate_pickles():
    """Yield the bytes of each pickle that is a file of the store or a part of a pack's record."""
    for path in STORE.rglob("*.joblib"):
        yield path.read_bytes()
    for path in STORE.rglob("*.pack"):
        content = path.read_bytes()
        yield from (content[match.start() :] for match in re.finditer(PICKLE_HEADER, content))


def scan_pickle(data):
    """Yield each string and each global's (module, name) in a pickle and those nested in it."""
    pushed, memo, operands = [], [], []
    for opcode, argument, _ in pickletools.genops(data):
        if opcode.name == "MEMOIZE":
            memo.append(pushed[-1])
        elif opcode.name == "STACK_GLOBAL":
            operands.append(pushed[-2:])
            pushed.append(None)
        elif isinstance(argument, str) or opcode.name.endswith("BINGET"):
            pushed.append(argument)  # An int is a memo index.
        elif opcode.name != "FRAME":
            pushed.append(None)
            if isinstance(argument, bytes) and argument.startswith(PICKLE_HEADER):
                yield from scan_pickle(argument)
    strings = {index: value for index, value in enumerate(memo) if isinstance(value, str)}
    yield from strings.values()
    # The memo of a linked.joblib starts with the live inputs, whose count is not stored. Take the
    # count with which the most module operands refer to a module that is also given literally.
    modules = {module for module, _ in operands if isinstance(module, str)}
    indexes = [module for module, _ in operands if isinstance(module, int)]
    offset = max(
        range(min(indexes, default=0) + 1),
        key=lambda count: sum(strings.get(index - count) in modules for index in indexes),
    )
    for pair in operands:
        yield tuple(strings[item - offset] if isinstance(item, int) else item for item in pair)


def test_pickles_refer_to_every_stored_name():
    items = {item for data in iterate_pickles() for item in scan_pickle(data)}
    expected = {
        (f"nbcheckpoint.{module}", name)
        for module, names in STORED_NAMES.items()
        for name in names.split()
    }
    references = (item for item in items if isinstance(item, tuple))
    assert {item for item in references if item[0].startswith("nbcheckpoint")} == expected
    assert items >= STEP_WRAPPER_STRINGS


def test_every_stored_name_has_a_replacement():
    unresolved = [
        (module, name)
        for module, names in STORED_NAMES.items()
        for name in names.split()
        if find_replacement(f"nbcheckpoint.{module}", name) is None
    ]
    assert unresolved == []


def test_check_passes_and_calls_are_listed(nb):
    open_store(nb, "format_3")
    result = nb.run_cli("check")
    assert result.returncode == 0, result.stdout + result.stderr
    rows = {
        line.split()[0]: line for line in nb.run_cli("list").stdout.splitlines() if line.strip()
    }
    assert "3 calls" in rows["make_zeros"]
    assert "1 call" in rows["make_scaler"]
    assert "2 calls" in rows["abs"]
    assert "item 4 of 4" in rows["loop"]


@pytest.mark.parametrize("read_checkpoint", [restore_checkpoint, load_checkpoint])
@pytest.mark.parametrize(
    ("notebook_name", "name", "expected"),
    [
        pytest.param("analysis.ipynb", "definitions", DEFINITIONS | ALIASES, id="definitions"),
        pytest.param("analysis.ipynb", "saved", DEFINITIONS | ALIASES, id="saved"),
        pytest.param("analysis.ipynb", "saved_steps", SAVED_STEPS, id="saved_steps"),
        pytest.param("analysis.ipynb", "values", VALUES, id="values"),
        pytest.param("analysis.ipynb", "patches", PATCHED_VALUES, id="patches"),
        pytest.param(
            "analysis.ipynb", "definition_patches", PATCHED_DEFINITIONS, id="definition_patches"
        ),
        pytest.param("instances.ipynb", "instances", INSTANCES | SPECIAL_INSTANCES, id="instances"),
        pytest.param("libraries.ipynb", "library_values", LIBRARY_VALUES, id="library_values"),
        pytest.param(
            "libraries.ipynb", "library_patches", PATCHED_LIBRARY_VALUES, id="library_patches"
        ),
    ],
)
def test_variables_are_complete(nb, read_checkpoint, notebook_name, name, expected):
    open_store(nb, "format_3", notebook_name)
    if read_checkpoint is load_checkpoint:  # `load` does not bind the modules that functions use.
        nb.run("import asyncio, numpy as np" + ", torch" * (name == "library_values"))
    read_checkpoint(nb, name)
    assert_expressions(nb, expected)


def test_restore_binds_the_classes_of_instances(nb):
    open_store(nb, "format_3", "instances.ipynb")
    restore_checkpoint(nb)
    assert_expressions(nb, INSTANCES | SPECIAL_INSTANCES | INSTANCE_ALIASES)


def test_restore_uses_live_classes(nb):
    open_store(nb, "format_3", "instances.ipynb")
    nb.run(cells.IMPORTS + cells.FUNCTIONS + cells.CLASSES + "live_class = Square")
    restore_checkpoint(nb)
    assert_expressions(
        nb, INSTANCES | SPECIAL_INSTANCES | INSTANCE_ALIASES | {"type(shape) is live_class": True}
    )


def test_restore_of_all_checkpoints_includes_the_paused_loop(nb):
    open_store(nb, "format_3")
    restore_checkpoint(nb)
    loop_values = {"out, totals, transform(5)": ([1, 4, 9], [6], 25)}
    assert_expressions(nb, DEFINITIONS | VALUES | PATCHED_VALUES | SAVED_STEPS | loop_values)


@pytest.mark.parametrize(
    ("notebook_name", "name", "expected"),
    [
        pytest.param(
            "analysis.ipynb", "definitions", FUNCTIONS | CLASSES | INSTANCES, id="definitions"
        ),
        pytest.param(
            "analysis.ipynb",
            "saved",
            CACHED_FUNCTION | SPECIAL_INSTANCES,
            id="lru_cache_exception_slots",
        ),
        pytest.param("instances.ipynb", "instances", INSTANCES, id="instances"),
        pytest.param("analysis.ipynb", "values", EXPORTED_VALUES, id="values"),
        pytest.param(
            "libraries.ipynb", "library_values", EXPORTED_LIBRARY_VALUES, id="library_values"
        ),
    ],
)
def test_exported_variables_are_complete(nb, notebook_name, name, expected):
    open_store(nb, "format_3", notebook_name)
    result = nb.run_cli("export", name, "exported", "--allow-version-mismatch")
    assert result.returncode == 0, result.stdout + result.stderr
    print(result.stdout, nb.run(READ_EXPORT).text)  # pytest shows this if an assertion fails.
    assert_expressions(nb, expected)


def test_function_without_source_does_not_block_other_variables(nb):
    open_store(nb, "format_3")
    result = restore_checkpoint(nb, "sourceless")
    assert "generated" in result.text
    assert_expressions(nb, {"with_source(1), numbers": (2, {1, 2})})


def test_references_to_errors_and_functions_resolve(nb):
    open_store(nb, "format_3")
    load_checkpoint(nb, "api")
    function_names = (
        "save load spend step map migration load_ipython_extension unload_ipython_extension"
    )
    public_errors = "CheckpointError CheckpointPaused RequirementFailed PipelineError"
    assert_expressions(
        nb,
        {
            f"api_functions == [getattr(nbcheckpoint, name) for name in {function_names!r}.split()]": True,
            f"[getattr(nbcheckpoint, name) in error_classes for name in {public_errors!r}.split()]": [
                True
            ]
            * 4,
            "list(map(type, [*error_instances, pipeline_error])) == error_classes": True,
            "[str(error) for error in error_instances]": ["message"] * 11,
            "[isinstance(error, nbcheckpoint.CheckpointError) for error in error_instances]": [
                True,
                *[False] * 3,
                *[True] * 7,
            ],
            "pipeline_error.step, pipeline_error.results": ("sum_rows", {"load_rows": [1]}),
            "len(unbound_marker)": 1,
        },
    )


@pytest.mark.parametrize(
    ("notebook_name", "name", "setup", "cell", "expected"),
    [
        pytest.param(
            "analysis.ipynb",
            "definitions",
            "",
            cells.DEFINITIONS_CELL,
            DEFINITIONS | ALIASES,
            id="definitions",
        ),
        pytest.param("analysis.ipynb", "values", "", cells.VALUES_CELL, VALUES, id="values"),
        pytest.param(
            "analysis.ipynb",
            "definition_patches",
            cells.DEFINITION_PATCH_INPUTS,
            cells.DEFINITION_PATCHES_CELL,
            PATCHED_DEFINITIONS,
            id="definition_patches",
        ),
        pytest.param(
            "instances.ipynb",
            "instances",
            cells.FUNCTIONS + cells.CLASSES,
            cells.INSTANCES_CELL,
            INSTANCES | SPECIAL_INSTANCES | INSTANCE_ALIASES,
            id="instances",
        ),
        pytest.param(
            "libraries.ipynb",
            "library_values",
            cells.LIBRARY_INPUTS,
            cells.LIBRARY_VALUES_CELL,
            LIBRARY_VALUES,
            id="library_values",
        ),
    ],
)
def test_adopted_cell_assigns_its_variables(nb, notebook_name, name, setup, cell, expected):
    open_store(nb, "format_3", notebook_name)
    nb.run(cells.IMPORTS + setup)
    result = adopt_checkpoint(nb, name, cell)
    assert result.work == [], result.text
    assert_expressions(nb, expected)


def test_adopted_cell_patches_live_inputs(nb):
    open_store(nb, "format_3")
    nb.run(cells.IMPORTS + cells.PATCH_INPUTS)
    objects = "[items, members, counts, groups, queue, buffer, generator, array, closure_cell, cache, thread_state]"
    nb.run(f"originals = {objects}")
    adopt_checkpoint(nb, "patches", cells.PATCHES_CELL)
    assert_expressions(
        nb, PATCHED_VALUES | {f"list(map(id, {objects})) == list(map(id, originals))": True}
    )
    assert "closed database" in nb.try_run("connection.cursor()").error


def test_adopted_cell_patches_live_library_objects(nb):
    open_store(nb, "format_3", "libraries.ipynb")
    nb.run(cells.LIBRARY_INPUTS)
    objects = "[pandas_frame, polars_frame, image, tensor, reshaped, torch_generator, lazy_layer, lazy_layer.weight]"
    ids = nb.evaluate(f"list(map(id, {objects}))")
    result = adopt_checkpoint(nb, "library_patches", cells.LIBRARY_PATCHES_CELL)
    assert result.work == [], result.text
    assert_expressions(nb, PATCHED_LIBRARY_VALUES | {f"list(map(id, {objects}))": ids})
    assert nb.evaluate("reshaped_view.tolist()") == [3.0]


def test_adopted_loop_resumes_at_its_last_item(nb):
    open_store(nb, "format_3")
    nb.run(cells.LOOP_INPUTS + "totals_alias = totals")
    result = adopt_checkpoint(nb, "loop", cells.LOOP_CELL)
    assert result.work == ["d"], result.text
    assert_expressions(nb, {"out, totals_alias": ([1, 4, 9, 16], [10])})


def test_adopted_steps_keep_their_calls(nb):
    open_store(nb, "format_3")
    nb.run("%checkpoints restore saved_steps --allow-version-mismatch")
    assert not nb.evaluate("make_zeros.is_cached(3)")
    nb.run(cells.IMPORTS + cells.STEPS.replace("np.zeros", "np.ones").replace("x * factor", "0"))
    nb.run("%checkpoints adopt make_zeros\n%checkpoints adopt make_scaler")
    assert nb.evaluate("[make_zeros(count).sum().item() for count in (3, 2**22, 5)]") == [0, 0, 5]
    assert nb.evaluate("[make_scaler(5)(2), make_scaler(6)(2)]") == [10, 0]


def test_autosave_restores(nb):
    open_store(nb, "format_3", "autosave.ipynb")
    restore_checkpoint(nb)
    assert_expressions(
        nb,
        {
            "square(3), cube(2), add_two(1), add_five(1), make_adder(1)(1)": (9, 8, 3, 6, 2),
            "model.describe(), models[0].describe(), Model(5).describe()": (
                "base:3",
                "base:4",
                "base:5",
            ),
            "type(model) is type(models[0]) is Model, notes['model'] is models[0]": (True, True),
            "notes['text'], count, math.floor(1.5)": ("é" * 200, 3, 1),
        },
    )
