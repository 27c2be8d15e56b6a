from nbcheckpoint.instrumentation.module_annotations import CompileMode, get_annotation_sources
from tests.unit.instrumentation.helpers import instrument

SOURCE = "a: int = f()\nif c:\n    b: str = g()\nd: float = h()"


def test_each_started_top_level_statement_has_its_own_module():
    sources = get_annotation_sources(instrument(SOURCE), [0, 1], CompileMode())
    assert sources == ["a: int", "if False: b: str"]


def test_compile_mode_joins_the_modules_and_adds_the_future_import():
    mode = CompileMode(as_one_module=True, string_annotations=True)
    (source,) = get_annotation_sources(instrument(SOURCE), [0, 1, 2], mode)
    assert source == "from __future__ import annotations\na: int\nb: str\nif False: d: float"
