"""What a run wrote after its snapshot is rolled back, or the resumed run names it."""

from textwrap import dedent

import pytest

IMPORTS = "from probe import fail_at, run_step\nimport os, shutil, uuid; from pathlib import Path"


@pytest.fixture
def resume_cell(kernels):
    """Return a function that fails a loop in its third item, and resumes it in another kernel."""

    def resume_cell(before, body):
        directory = kernels.create_directory()
        cell = (
            f"%%checkpoint {directory.name} --every 1\n{before}\n"
            f"def write(n):\n    {dedent(body)}\n    run_step()\n"
            "for n in range(4):\n    [*map(write, [n])]"
        )
        for kernel, failing_step in ((kernels.first, 3), (kernels.second, 0)):
            kernels.reset(kernel, directory)
            kernel.run(f"{IMPORTS}\nfail_at({failing_step})")
            result = kernel.try_run(cell)
        assert "resumed at item 3" in result.text
        return result.text, directory, cell

    return resume_cell


def test_resumed_run_keeps_the_tree_that_it_cleared_as_an_input(kernels, resume_cell):
    text, directory, cell = resume_cell(
        "shutil.rmtree('out', ignore_errors=True); os.mkdir('out')",
        "Path(f'out/{n}').write_text(str(len(os.listdir('out'))))",
    )
    assert [path.read_text() for path in sorted(directory.glob("out/*"))] == list("0123")
    assert "output" not in text
    (directory / "out/stray").touch()
    assert "the list of out/** changed" in kernels.second.run(cell).text


def test_resume_after_a_cleared_tree_hits(kernels, resume_cell):
    text, directory, cell = resume_cell(
        "shutil.rmtree('out', ignore_errors=True); os.mkdir('out')", "Path(f'out/{n}.txt').touch()"
    )
    assert "output" not in text
    assert kernels.second.run(cell).work == []
    (directory / "out/stray").touch()
    assert "the list of out/** changed" in kernels.second.run(cell).text


def test_deleted_file_is_restored(resume_cell):
    text, _, _ = resume_cell(
        "Path('2').touch()", "os.path.exists(str(n)) and (os.remove(str(n)), print('deleted', n))"
    )
    assert (text.count("deleted 2"), "could not be" in text) == (1, False)


@pytest.mark.parametrize(
    ("before", "body", "expected"),
    [
        ("", "Path(f'{uuid.uuid4()}.txt').touch()", "may duplicate some output"),
        ("", "os.system('touch $$.txt')", "may duplicate some output"),
        ("", "os.system('f=lo; echo 1 >> ${f}g')", "log could not be rolled back"),
        ("seen = set()", "seen.add(id(n))", "its code calls `id`"),
    ],
)
def test_resumed_run_names_what_may_differ(resume_cell, before, body, expected):
    assert expected in resume_cell(before, body)[0]
