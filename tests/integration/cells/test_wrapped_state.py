"""Inputs and effects that a cell reaches through an iterator, a wrapper or a library's container."""

import pytest
from kernel_pair import RerunCase, vary_files, vary_setup

INSTALL_LIBRARY = """
    Path("libs/shelf-1.dist-info").mkdir(parents=True)
    Path("libs/shelf-1.dist-info/METADATA").write_text("Name: shelf\\nVersion: 1\\n")
    Path("libs/shelf-1.dist-info/RECORD").write_text("shelf.py,,\\n")
    Path("libs/shelf.py").write_text('''
    import gettext, io, os
    __version__ = "1"
    _files = {}
    _catalogs = {}
    def write_file(name, content): _files[name] = io.BytesIO(content)
    def read_file(name): return _files[name].getvalue()
    def activate(name): _catalogs[name] = gettext.NullTranslations()
    def list_locales(): return list(_catalogs)
    def iter_values(name): yield os.getenv(name)
    class CopyingDict(dict):
        def __setitem__(self, key, value): super().__setitem__(key, value.copy())
    ''')
"""
IMPORT_LIBRARY = "import os, sys; sys.path.append('libs'); import shelf\n"
SET_VARIABLE = "import os; os.environ['APP_@@'] = '@@'"

INPUT_CASES = {
    "environment names in a loop": vary_setup(
        SET_VARIABLE, "y = []\nfor k in os.environ:\n    if k.startswith('APP_'): y.append(k)"
    ),
    "environment values in a comprehension": vary_setup(
        "import os; os.environ['APP_MODE'] = '@@'",
        "y = {k: v for k, v in os.environ.items() if k.startswith('APP_')}",
    ),
    "read by a library's generator": vary_setup(
        IMPORT_LIBRARY + "os.environ['APP_MODE'] = '@@'",
        "for value in shelf.iter_values('APP_MODE'): y = str(value)",
        file_setup=INSTALL_LIBRARY,
    ),
    "file in a library's memory": vary_setup(
        IMPORT_LIBRARY + "shelf.write_file('a', b'@@')",
        "y = shelf.read_file('a')",
        file_setup=INSTALL_LIBRARY,
    ),
    "hidden directory of a program in a named directory": vary_files(
        "Path('repo/.sh').mkdir(parents=True, exist_ok=True); Path('repo/.sh/a').write_text('@@')",
        "import subprocess",
        "y = subprocess.check_output(['sh', '-c', 'cat $0/.s?/a', 'repo'])",
    ),
}


@pytest.mark.parametrize("case", INPUT_CASES.values(), ids=INPUT_CASES)
def test_changed_input_causes_a_miss(kernels, case):
    kernels.assert_misses(case)


@pytest.mark.parametrize(
    "removal", ["shutil.rmtree('out', ignore_errors=True)", "os.system('rm -rf out')"]
)
def test_new_entry_in_a_cleared_directory_causes_a_miss(kernels, removal):
    body = f"{removal}\nos.makedirs('out/part')\nopen('out/part/a', 'w').close()"
    case = RerunCase("import os, shutil", body, "os.listdir('out/part')")
    kernels.assert_hits(case)
    case.new_file_setup = "os.makedirs('out/part', exist_ok=True); Path('out/part/old').touch()"
    kernels.assert_misses(case, same_value=True)


def test_missing_file_is_an_input_of_an_open_for_update(kernels):
    body = """
        try: y = Path('count').open('r+').close() or 'updated'
        except FileNotFoundError: y = Path('count').write_text('1') and 'created'
    """
    case = RerunCase("from pathlib import Path", body, "y")
    case.new_file_setup = "Path('count').write_text('1')"
    kernels.assert_misses(case)


WRITERS = {
    "writer": "writer = csv.writer(file); row = [1]",
    "DictWriter": "writer = csv.DictWriter(file, 'a'); row = {'a': 1}",
}


@pytest.mark.parametrize("writer", WRITERS.values(), ids=WRITERS)
def test_row_for_an_open_file_is_written_again(kernels, writer):
    setup = f"import csv; file = open('rows', 'w'); {writer}"
    case = RerunCase(setup, "writer.writerow(row)", "file.close() or open('rows').read()")
    kernels.assert_misses(case, same_value=True)


@pytest.mark.parametrize("writer", WRITERS.values(), ids=WRITERS)
def test_hit_restores_the_buffer_of_a_writer(kernels, writer):
    setup = f"import csv, io; file = io.StringIO(); {writer}"
    kernels.assert_hits(RerunCase(setup, "writer.writerow(row)", "file.getvalue()"))


def test_hit_restores_the_translation_catalog_that_a_cell_loads(kernels):
    case = RerunCase(
        IMPORT_LIBRARY,
        "for name in ['fr']: shelf.activate(name)",
        "shelf.list_locales()",
        file_setup=INSTALL_LIBRARY,
    )
    kernels.assert_hits(case)


def test_patch_keeps_the_values_of_a_dict_that_copies_them(kernels):
    setup = IMPORT_LIBRARY + "config = shelf.CopyingDict(a=[]); part = config['a']"
    case = RerunCase(setup, "config['b'] = []", "config['a'] is part", file_setup=INSTALL_LIBRARY)
    kernels.assert_hits(case)


def test_patch_keeps_the_dict_that_a_bidict_shares(kernels):
    setup = """
        class bidict:
            __module__ = 'bidict'
            def __init__(self, items): self.items = dict(items)
            def __reduce__(self): return bidict, (list(self.items.items()),)
        vocabulary = bidict({}); shared = vocabulary.items
    """
    kernels.assert_hits(RerunCase(setup, "vocabulary.items['a'] = 1", "shared"))
