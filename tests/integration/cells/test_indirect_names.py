"""Inputs that no global of the cell names: builtins, `__main__`, `os.environ` and import effects."""

import pytest
from kernel_pair import RerunCase, make_cell, vary_files, vary_setup

TARGET_PACKAGE = """
    for name in ('tiny', 'tiny-1.dist-info'): os.makedirs(f'libs/{name}', exist_ok=True)
    Path('libs/tiny-1.dist-info/RECORD').write_text('tiny/__init__.py,,')
    Path('libs/tiny/__init__.py').write_text(
        '__version__ = "@@"\\nstate = (i for i in [1])\\ndef f(): return state and __version__'
    )
"""


def write_module(name, source):
    return f"Path('{name}.py').write_text({source!r});"


CASES = {
    "dunder": vary_setup("__rate__ = @@", "y = __rate__", "`__rate__`"),
    "builtin": vary_setup("import builtins; builtins.RATE = @@", "y = RATE", "builtins.RATE"),
    "attribute of builtins": vary_setup("import builtins; builtins.RATE = @@", "y = builtins.RATE", "builtins.RATE"),
    "builtin in a module": vary_setup(
        "import builtins, helpers; builtins.scale = lambda: @@", "y = helpers.f()", "builtins.scale", file_setup=write_module("helpers", "def f(): return scale()")
    ),
    "__main__ in the cell": vary_setup("rate = @@", "from __main__ import rate as r\ny = r + 1", "`rate`"),
    "__main__ in a module": vary_setup(
        "import helpers; rate = @@", "y = helpers.f()", "`rate`", file_setup=write_module("helpers", "def f():\n from __main__ import rate\n return rate")
    ),
    "os.environ as an argument": vary_setup(
        "import os, string; os.environ['MODE'] = '@@'", "y = string.Template('$MODE').substitute(os.environ)", "$MODE"
    ),
    "os.environ in an object": vary_setup(
        "import os, collections; os.environ['MODE'] = '@@'; config = collections.ChainMap({}, os.environ)", "y = config['MODE']", "$MODE"
    ),
    "seed at import": vary_files(
        write_module("config", "import random; random.seed(@@)"), "import random", "import config\ny = random.random()", "config.py"
    ),
    "seed from another module": vary_files(
        write_module("base", "SEED = @@") + write_module("config", "import base, random; random.seed(base.SEED)"),
        "import random", "import config\ny = random.random()", "base.SEED",
    ),
    "environment at import": vary_files(
        write_module("config", "import os; os.environ['MODE'] = '@@'"), "import os", "import config\ny = os.environ['MODE']", "config.py"
    ),
    "pip --target": vary_files(
        TARGET_PACKAGE, "import sys; sys.path.append('libs'); import tiny", "y = tiny.f()", "the version of tiny"
    ),
}  # fmt: skip


@pytest.fixture(autouse=True, scope="module")
def remove_custom_builtins(kernels):
    yield
    for kernel in (kernels.first, kernels.second):
        kernel.run("import builtins\nfor name in ('RATE', 'scale'): vars(builtins).pop(name, None)")


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_changed_input_causes_a_miss(kernels, case):
    kernels.assert_misses(case)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_unchanged_input_hits(kernels, case):
    kernels.assert_hits(RerunCase(case.setup, case.body, "y", file_setup=case.file_setup))


def test_hit_assigns_builtins_and_dunder_variables(kernels):
    setup = "import builtins; builtins.RATE = __count__ = 0\ndef f():\n global __count__\n __count__ = 3"
    kernels.assert_hits(RerunCase(setup, "f()\nbuiltins.RATE = 2", "(RATE, __count__)"))


def test_variable_that_a_library_reads_by_itself_is_no_input(kernels):
    setup = "import os, shutil, string; os.environ['MODE'] = '1'; os.environ['LINES'] = '{}'"
    body = "shutil.get_terminal_size()\ny = string.Template('$MODE').substitute(os.environ)"
    kernels.assert_hits(RerunCase(setup.format(1), body, "y", new_setup=setup.format(2)))


def test_module_sets_its_seed_only_once(kernels):
    directory = kernels.create_directory(write_module("config", "import random; random.seed(1)"))
    kernel = kernels.first
    kernels.reset(kernel, directory)
    cell = make_cell("import config, random\ny.append(random.random())", directory.name)
    kernel.run("y = []")
    kernel.run(cell)
    kernel.run("first = y.pop()")
    assert "already imported" in kernel.run(cell).text
    assert kernel.evaluate("y != [first]")
