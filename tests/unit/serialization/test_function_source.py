"""Extracting the source of one function."""

from nbcheckpoint.serialization import function_source


def test_source_is_the_lambda_with_the_same_instructions():
    functions = [lambda x: x + 1, lambda x: x * 2]
    kind, text = function_source.get_source(functions[1])
    assert (kind, text.strip()) == ("function", "lambda x: x * 2")


def test_source_of_annotations_is_their_unevaluated_text():
    def function(x: list[int], y: "text"): ...  # noqa: F821, UP037

    source = function_source.get_source(function.__annotate__)
    assert source == ("annotations", {"x": "list[int]", "y": "'text'"})


def test_file_edited_after_import_is_not_stored_as_source(tmp_path):
    path = tmp_path / "helpers.py"
    path.write_text("def f(x): return x + x\n")
    exec(compile("def f(x): return x * x\n", str(path), "exec"), namespace := {})
    assert function_source.get_source(namespace["f"]) is None
