"""Cells hit with iterators, dispatch registries, templates and workbooks, and keep their state."""

import pytest
from kernel_pair import RerunCase

HIT_CASES = {
    "range iterator": RerunCase("items = iter(range(9))", "y = next(items)", "(y, list(items))"),
    "enumerate": RerunCase("items = enumerate('abc')", "y = next(items)", "(y, list(items))"),
    "single dispatch": RerunCase(
        "import functools\n@functools.singledispatch\ndef show(x): return 'any'",
        "@show.register\ndef _(x: int): return 'int'\ny = show(1)",
        "(y, show(2), show(''), list(show.registry))",
    ),
    "template": RerunCase(
        "import jinja2",
        "template = jinja2.Template('a {{ x | upper }}'); y = template.render(x='b')",
        "(y, template.render(x='c'))",
    ),
    "workbook": RerunCase(
        "import openpyxl; book = openpyxl.Workbook(); sheet = book.active",
        "sheet.append([1, 2]); cell = sheet['A1']; other = book.create_sheet('z')",
        "(list(sheet.values), cell is sheet['A1'], other is book['z'])",
    ),
    "struct classes": RerunCase(
        "import msgspec; from msgspec.json import decode, encode",
        """
        class Item(msgspec.Struct, frozen=True, rename='camel', tag=True):
            item_id: int
            labels: list[str] = []
            def __post_init__(self): assert self.item_id
        class Part(Item, kw_only=True):
            unit_cost: float = 1.5
            owner: str = msgspec.field(name='by')
        part = decode(encode(Part(1, owner='a')), type=Part)
        """,
        "(part, encode(part), decode(encode(Item(2)), type=Item | Part), Part.__signature__,"
        " encode(msgspec.defstruct('Later', [('a_b', int, 0)], bases=(Item,))(1)))",
    ),
    "arguments of `__new__`": RerunCase(
        "class Point:\n    def __new__(cls, x): return super().__new__(cls)\n"
        "    def __init__(self, x): self.x = x",
        "point = Point(1)",
        "point.x",
    ),
}
STRUCT = "import msgspec\nclass Item(msgspec.Struct{}):\n    item_id: int = {}"


@pytest.mark.parametrize("case", HIT_CASES.values(), ids=HIT_CASES)
def test_hit_equals_a_run(kernels, case):
    kernels.assert_hits(case)


def test_defaults_and_options_of_a_struct_are_inputs(kernels):
    arguments = STRUCT.format("", 1), "y = msgspec.json.encode(Item())", "y"
    kernels.assert_hits(RerunCase(*arguments))
    kernels.assert_misses(RerunCase(*arguments, STRUCT.format("", 2)))
    kernels.assert_misses(RerunCase(*arguments, STRUCT.format(", rename='camel'", 1)))
