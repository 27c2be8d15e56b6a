"""Any change that affects a cell's result causes a cache miss, and the status line names it."""

import pytest
from kernel_pair import RerunCase, vary_files, vary_setup

pytestmark = pytest.mark.h5py

IMPORT_NUMPY = "import numpy as np\n"
IMPORT_PANDAS = "import pandas as pd\n"
IMPORT_PATH = "import os\nfrom pathlib import Path\n"


def vary_module(source, setup, body):
    return vary_files(f"Path('helpers.py').write_text({source!r})", setup, body, "helpers")


VALUE_CASES = {
    "cell text": RerunCase("", "y = 1", "y", new_body="y = 2", reason="code"),
    "input value": vary_setup("rate = @@", "y = rate * 2", "`rate`"),
    "equal value of another type": RerunCase("x = 1", "y = x", "y", "x = True"),
    "sign of zero": RerunCase("x = [0.0]", "y = x[0]", "y", "x = [-0.0]"),
    "nesting": RerunCase("x = [[1], [], 2]", "y = str(x)", "y", "x = [[], [1], 2]"),
    "dict order": RerunCase("d = dict(a=1, b=2)", "y = list(d)", "y", "d = dict(b=2, a=1)"),
    "one element of a large array": vary_setup(
        IMPORT_NUMPY + "frames = np.zeros(5_000_000); frames[1_234_567] = @@",
        "y = frames.sum()",
        "frames",
    ),
    "same bytes, other shape": RerunCase(
        IMPORT_NUMPY + "a = np.arange(6).reshape(2, 3)",
        "y = a.sum(0)",
        "y",
        IMPORT_NUMPY + "a = np.arange(6).reshape(3, 2)",
    ),
    "same bytes, other order": RerunCase(
        IMPORT_NUMPY + "a = np.arange(4).reshape(2, 2)",
        "y = a[0]",
        "y",
        IMPORT_NUMPY + "a = np.arange(4).reshape(2, 2).T",
    ),
    "renamed column": vary_setup(IMPORT_PANDAS + "df = pd.DataFrame({'a@@': [1]})", "y = list(df)"),
    "aliased variables": RerunCase(
        "a = []; b = []", "a.append(1)\ny = len(b)", "y", "a = b = []", reason="same object"
    ),
    "one object twice in a list": RerunCase("a = [[], []]", "a[0].append(1)", "a", "a = [[]] * 2"),
    "arrays that share memory": RerunCase(
        IMPORT_NUMPY + "a = np.zeros(2); b = np.zeros(2)",
        "a += 1\ny = b.sum()",
        "y",
        IMPORT_NUMPY + "a = np.zeros(2); b = a[:]",
    ),
    "shadowed builtin": RerunCase("", "y = len('ab')", "y", "len = lambda _: 9"),
    "variable that was missing": RerunCase("", "try: y = x\nexcept NameError: y = 0", "y", "x = 1"),
    "assigned only in a branch not taken": vary_setup("c = False; x = @@", "if c: x = 0\ny = x"),
    "assigned only in a loop that is empty": vary_setup("x = @@", "for x in []: pass\ny = x"),
    "assigned after an error that is caught": vary_setup(
        "x = @@", "try: x = 1 / 0\nexcept Exception: pass\ny = x"
    ),
    "assigned after an error that is suppressed": vary_setup(
        "import contextlib; x = @@", "with contextlib.suppress(Exception): x = 1 / 0\ny = x"
    ),
    "read in the first iteration of a loop": vary_setup(
        "x = @@", "y = []\nfor i in range(2):\n    y.append(x)\n    x = 5"
    ),
    "read by a class body": vary_setup("x = @@", "class A:\n    x = x\ny = A.x"),
    "read by a method, behind a class attribute": vary_setup(
        "x = @@", "class A:\n    x = 0\n    def f(self): return x\ny = A().f()"
    ),
    "read by a function that is defined in the cell": vary_setup(
        "x = @@", "def f(): return x\ng = f\ny = g()"
    ),
    "read by an exception clause": vary_setup(
        "E = [KeyError, ValueError][@@ - 1]",
        "try:\n    try: {}[0]\n    except E: y = 1\nexcept KeyError: y = 2",
    ),
    "attribute that __getstate__ omits": vary_setup(
        "class A:\n    def __getstate__(self): return {}\na = A(); a.k = @@", "y = a.k"
    ),
    "pending rows of a cursor": vary_setup(
        "import sqlite3; rows = sqlite3.connect(':memory:').execute('select @@ a union select 5')",
        "y = rows.fetchall()",
    ),
    "autograd graph": vary_setup(
        "import torch; w = torch.zeros(1, requires_grad=True); loss = (w * @@).sum()",
        "loss.backward()",
        expression="w.grad",
    ),
    "gradient hook": vary_setup(
        "import torch; w = torch.ones(1, requires_grad=True); w.register_hook(lambda g: g * @@)",
        "w.sum().backward()",
        expression="w.grad",
    ),
    "settings of a session": vary_setup(
        "import requests; s = requests.Session(); K = @@; s.headers['K'] = str(K)",
        "s.headers['A'] = s.headers['K']",
        expression="s.headers['A']",
    ),
    "widget": vary_setup(
        "import ipywidgets; slider = ipywidgets.IntSlider(@@)", "y = slider.value"
    ),
    "running generator": vary_setup("g = (n * @@ for n in [1, 2])", "y = next(g)", "`g`"),
    "position of an open file": vary_setup(
        "open('t', 'w').write('abc'); f = open('t'); f.read(@@)", "y = f.read(1)"
    ),
}

DEFINITION_CASES = {
    "helper of a helper": vary_setup(
        "def inner(x): return x + @@\ndef outer(x): return inner(x) * 2", "y = outer(1)", "`inner`"
    ),
    "global read by a helper": vary_setup(
        "LIMIT = @@\ndef clip(x): return min(x, LIMIT)", "y = clip(9)", "`LIMIT`"
    ),
    "default": vary_setup("def f(x=@@): return x", "y = f()"),
    "closure": vary_setup("f = (lambda k: lambda: k)(@@)", "y = f()"),
    "docstring": vary_setup("def f():\n    'v@@'", "y = f.__doc__"),
    "helper in a dict": vary_setup("K = @@; ops = {'f': lambda: K}", "y = ops['f']()"),
    "partial": vary_setup(
        "import functools; K = @@; f = functools.partial(lambda a: a * K, 3)", "y = f()"
    ),
    "decorated helper": vary_setup(
        "import contextlib\n@contextlib.contextmanager\ndef f(): yield @@", "with f() as y: pass"
    ),
    "cached helper": vary_setup(
        "import functools\nK = @@\n@functools.cache\ndef f(): return K", "y = f()"
    ),
    "vectorised helper": vary_setup(
        IMPORT_NUMPY + "f = np.vectorize(lambda x: x * @@)", "y = f([1])"
    ),
    "ufunc of a helper": vary_setup(
        IMPORT_NUMPY + "f = np.frompyfunc(lambda x: x * @@, 1, 1)", "y = f(1)"
    ),
    "dispatched helper": vary_setup(
        "import functools\n@functools.singledispatch\ndef f(x): return 0\n@f.register\ndef on_int(x: int): return @@",
        "y = f(1)",
    ),
    "method of an input": vary_setup(
        "class S:\n    def apply(self, x): return x * @@\ns = S()", "y = s.apply(2)"
    ),
    "method of a base class": vary_setup(
        "class A:\n    @property\n    def p(self): return @@\nclass B(A): pass\nb = B()", "y = b.p"
    ),
    "method of a deleted class": vary_setup(
        "class A:\n    def f(self): return @@\na = [A()]\ndel A", "y = a[0].f()"
    ),
    "method of a named tuple": vary_setup(
        "import typing\nclass P(typing.NamedTuple):\n    x: int\n    def f(self): return @@\np = P(1)",
        "y = p.f()",
    ),
    "enum value": vary_setup("import enum\nclass E(enum.Enum):\n    A = @@", "y = E.A.value"),
    "validator": vary_setup(
        "import pydantic\nclass M(pydantic.BaseModel):\n    x: int\n    @pydantic.field_validator('x')\n"
        "    @classmethod\n    def v(cls, x): return x * @@",
        "y = M(x=1).x",
    ),
    "helper defined by exec": vary_setup(
        "namespace = {'K': @@}; exec('def f(): return K', namespace); f = namespace['f']; del namespace",
        "y = f()",
    ),
    "local module": vary_module("def f(): return @@", "import helpers", "y = helpers.f()"),
    "constant of a local module": vary_module(
        "K = @@\ndef f(): return K", "from helpers import f", "y = f()"
    ),
    "class of a local module": vary_module(
        "class A:\n    def f(self): return @@",
        "import helpers; a = helpers.A(); del helpers",
        "y = a.f()",
    ),
    "module passed as an argument": vary_module(
        "def f(): return @@", "import helpers", "y = getattr(helpers, 'f')()"
    ),
    "module imported by the cell": vary_module(
        "def f(): return @@", "", "import helpers\ny = helpers.f()"
    ),
    "name imported by the cell": vary_module("K = @@", "", "from helpers import K as y"),
    "module imported by a helper": vary_module(
        "K = @@", "def f():\n    import helpers\n    return helpers.K", "y = f()"
    ),
    "module imported by its name": vary_module(
        "K = @@", "import importlib", "y = importlib.import_module('helpers').K"
    ),
    "module in a package": vary_files(
        "os.makedirs('pkg', exist_ok=True); Path('pkg/a.py').write_text('def f():\\n from .b import K\\n return K');"
        "Path('pkg/b.py').write_text('K = @@')",
        "import pkg.a",
        "y = pkg.a.f()",
        "pkg.b",
    ),
    "class that a pickle names": vary_setup(
        "import pickle\nclass A:\n    def f(self): return @@\ndata = pickle.dumps(A())",
        "y = pickle.loads(data).f()",
    ),
    "module that the cell reloads": vary_module(
        "def f(): return @@",
        "import helpers, importlib",
        "importlib.reload(helpers)\ny = helpers.f()",
    ),
    "script that is run": vary_files("Path('s.py').write_text('y = @@')", "", "%run s.py", "s.py"),
}
DEFINITION_CASES["class of a local module"].reason = "`a`"

DYNAMIC_NAME_CASES = {
    "eval": vary_setup("x = @@; text = 'x + 1'", "y = eval(text)", "`x`"),
    "eval in a helper": vary_setup("x = @@\ndef f(name): return eval(name)", "y = f('x')", "`x`"),
    "exec": vary_setup("x = @@", "exec('y = x')", "`x`"),
    "globals by a literal": vary_setup("x = @@", "y = globals()['x']", "`x`"),
    "globals by a variable": vary_setup("x = @@; name = 'x'", "y = globals().get(name)", "`x`"),
    "__main__ through sys.modules": vary_setup(
        "import sys; x = @@; name = 'x'", "y = getattr(sys.modules[__name__], name)"
    ),
    "SQL in a polars context": vary_setup(
        "import polars as pl; df = pl.DataFrame({'a': [@@]})",
        "y = pl.SQLContext(register_globals=True).execute('select a from df', eager=True).item()",
    ),
    "test for a name": RerunCase("", "y = 'x' in globals()", "y", "x = 1"),
    "format with locals": vary_setup("x = @@", "y = '{x}'.format(**locals())", "`x`"),
    "query": vary_setup(
        IMPORT_PANDAS + "df = pd.DataFrame({'a': [1, 2, 3]}); cut = @@",
        "y = len(df.query('a > @cut'))",
        "`cut`",
    ),
    "pandas.eval": vary_setup(IMPORT_PANDAS + "cut = @@", "y = pd.eval('cut + 1')", "`cut`"),
    "%time": vary_setup("x = @@", "%time y = x", "`x`"),
    "shell command": vary_setup("cut = @@", "y = !echo {cut}", "`cut`"),
    "shell command with $name": vary_setup("cut = @@", "y = !echo $cut", "`cut`"),
    "SQL over a frame": vary_setup(
        IMPORT_PANDAS + "import duckdb; df = pd.DataFrame({'a': [@@]})",
        "y = duckdb.sql('select a from df').fetchall()",
        "`df`",
    ),
    "SQL on a connection": vary_setup(
        IMPORT_PANDAS
        + "import duckdb; db = duckdb.connect(); df = pd.DataFrame({'a': [@@]}); table = 'df'",
        "y = db.execute(f'select a from {table}').fetchall()",
        "`df`",
    ),
    "thread-local data": vary_setup(
        "import threading; local = threading.local(); local.k = @@", "y = local.k", "`local`"
    ),
    "context variable": vary_setup(
        "import contextvars; k = contextvars.ContextVar('k'); k.set(@@)", "y = k.get()", "`k`"
    ),
    "SQL in polars": vary_setup(
        "import polars as pl; df = pl.DataFrame({'a': [@@]})",
        "y = pl.sql('select a from df', eager=True).item()",
        "`df`",
    ),
}

WRITE_TEXT = "Path('t.txt').write_text('@@')"
WRITE_PARQUET = "import polars; polars.DataFrame({'a': [@@]}).write_parquet('t.parquet')"
WRITE_DATASET = "import polars; os.makedirs('d/k=1', exist_ok=True); polars.DataFrame({'a': [@@]}).write_parquet('d/k=1/t.parquet')"
WRITE_IMAGE = "from PIL import Image; Image.new('L', (2, 2), @@).save('t.png')"
WRITE_SQLITE = "import sqlite3; db = sqlite3.connect('t.db'); db.executescript('drop table if exists t; create table t as select @@ a')"
WRITE_DUCKDB = "import duckdb; duckdb.connect('t.duckdb').execute('create or replace table t as select @@ a').close()"
WRITE_HDF5 = "import h5py; f = h5py.File('t.h5', 'w'); f['a'] = [@@]; f.close()"
WRITE_NPY = "import numpy; numpy.save('t.npy', [@@])"
WRITE_TENSORS = (
    "import numpy, safetensors.numpy as s; s.save_file({'a': numpy.array([@@])}, 't.safetensors')"
)
DEFINE_STEM = "stem = 't'\n"  # No input contains the complete filename.

FILE_CASES = {
    "text": vary_files(WRITE_TEXT, DEFINE_STEM, "y = open(stem + '.txt').read()", "t.txt"),
    "same size and modification time": vary_files(
        WRITE_TEXT + "; os.utime('t.txt', (1, 1))",
        DEFINE_STEM,
        "y = open(stem + '.txt').read()",
        "t.txt",
    ),
    "in a thread": vary_files(
        WRITE_TEXT,
        DEFINE_STEM + IMPORT_PATH + "from concurrent.futures import ThreadPoolExecutor",
        "with ThreadPoolExecutor() as pool: y = pool.submit(Path(stem + '.txt').read_text).result()",
        "t.txt",
    ),
    "in a worker process": vary_files(
        WRITE_TEXT,
        DEFINE_STEM + IMPORT_PATH + "from concurrent.futures import ProcessPoolExecutor",
        "with ProcessPoolExecutor(1) as pool: y = list(pool.map(Path.read_text, [Path(stem + '.txt')]))",
        "t.txt",
    ),
    "in a pool": vary_files(
        WRITE_TEXT,
        DEFINE_STEM + IMPORT_PATH + "import multiprocessing",
        "with multiprocessing.Pool(1) as pool: y = pool.map(Path.read_text, [Path(stem + '.txt')])",
        "t.txt",
    ),
    "in a joblib worker": vary_files(
        WRITE_TEXT,
        DEFINE_STEM
        + "import os; from joblib import Parallel, delayed\ndef read(p): return open(p).read()",
        "y = Parallel(2)(delayed(read)(os.path.abspath(stem + end)) for end in ['.txt'])",
        "t.txt",
    ),
    "named only in a forked worker": vary_files(
        WRITE_TEXT,
        DEFINE_STEM + "import multiprocessing\ndef read(end): return open(stem + end).read()",
        "with multiprocessing.get_context('fork').Pool(1) as pool: y = pool.map(read, ['.txt'])",
        "t.txt",
    ),
    "named only in a joblib worker": vary_files(
        WRITE_TEXT,
        DEFINE_STEM
        + "import os; from joblib import Parallel, delayed\ndef read(directory): return open(f'{directory}/{stem}.txt').read()",
        "y = Parallel(2)([delayed(read)(os.getcwd())])",
        "t.txt",
    ),
    "read by a cached function": vary_files(
        WRITE_TEXT,
        DEFINE_STEM
        + "import functools\n@functools.lru_cache\ndef read(): return open(stem + '.txt').read()\nread()",
        "y = read()",
        "cached",
    ),
    "in a hidden directory at home": vary_files(
        "Path.home().joinpath('.cache/data').mkdir(parents=True, exist_ok=True); Path.home().joinpath('.cache/data/t.csv').write_text('a\\n@@')",
        DEFINE_STEM + IMPORT_PANDAS,
        "y = pd.read_csv(f'~/.cache/data/{stem}.csv').a[0]",
        "t.csv",
    ),
    "archive from an earlier cell": vary_files(
        "import numpy; numpy.savez('t.npz', a=@@)",
        IMPORT_NUMPY + "data = np.load('t.npz')",
        "y = data['a']",
        "t.npz",
    ),
    "DuckDB view over a file": vary_files(
        WRITE_PARQUET,
        "import duckdb; db = duckdb.connect(); db.execute(\"create view v as from 't.parquet'\")",
        "y = db.sql('from v').fetchall()",
    ),
    "named in a command": vary_files(
        WRITE_TEXT,
        DEFINE_STEM + "import subprocess",
        "y = subprocess.check_output(['cat', stem + '.txt'])",
        "t.txt",
    ),
    "named by an input": vary_files(
        WRITE_TEXT,
        "import os; job = {'paths': ['t.txt']}",
        "y = os.popen('cat ' + job['paths'][0]).read()",
        "t.txt",
    ),
    "declared": vary_files(WRITE_TEXT, "", "y = !cat *.txt", "t.txt", "--depends *.txt"),
    "declared directory": vary_files(
        WRITE_DATASET, "", "y = !cat d/*/* | cksum", "t.parquet", "--depends d"
    ),
    "existence check": RerunCase(
        IMPORT_PATH,
        "y = Path('flag').exists()",
        "y",
        new_file_setup="Path('flag').touch()",
        reason="flag",
    ),
    "file size": vary_files(
        "Path('t.txt').write_text('x' * @@)",
        DEFINE_STEM + IMPORT_PATH,
        "y = os.path.getsize(stem + '.txt')",
        "t.txt",
    ),
    "opened and missing": RerunCase(
        "",
        "try: y = open('flag').read()\nexcept OSError: y = None",
        "y",
        new_file_setup="Path('flag').touch()",
    ),
    "listed by a pattern": vary_files(
        "os.makedirs('d', exist_ok=True); Path('d/@@.txt').touch()",
        IMPORT_PATH,
        "y = len(list(Path('d').glob('*.txt')))",
        "d/*.txt",
    ),
    "listed by glob": vary_files(
        "os.makedirs('d/e', exist_ok=True); Path('d/e/@@.txt').touch()",
        "import glob",
        "y = len(glob.glob('d/**/*.txt', recursive=True))",
    ),
    "os.walk": vary_files(
        "os.makedirs('d/e', exist_ok=True); Path('d/e/@@').touch()",
        IMPORT_PATH,
        "y = sum(len(names) for *_, names in os.walk('d'))",
        "d/e",
    ),
    "copied": vary_files(
        WRITE_TEXT,
        DEFINE_STEM + "import shutil",
        "y = open(shutil.copy(stem + '.txt', 'copy')).read()",
        "t.txt",
    ),
    "pandas csv": vary_files(
        "Path('t.csv').write_text('a\\n@@\\n')",
        DEFINE_STEM + IMPORT_PANDAS,
        "y = pd.read_csv(stem + '.csv').a.sum()",
        "t.csv",
    ),
    "pandas parquet": vary_files(
        WRITE_PARQUET,
        DEFINE_STEM + IMPORT_PANDAS,
        "y = pd.read_parquet(stem + '.parquet').a.sum()",
        "t.parquet",
    ),
    "pandas parquet directory": vary_files(
        WRITE_DATASET, IMPORT_PANDAS, "y = pd.read_parquet('d').a.sum()", "t.parquet"
    ),
    "polars": vary_files(
        WRITE_PARQUET,
        DEFINE_STEM + "import polars as pl",
        "y = pl.read_parquet(f'{stem}.parquet').item()",
        "t.parquet",
    ),
    "polars, imported by the cell": vary_files(
        WRITE_PARQUET,
        DEFINE_STEM,
        "from polars import read_parquet\ny = read_parquet(f'{stem}.parquet').item()",
        "t.parquet",
    ),
    "polars scan of a pattern": vary_files(
        WRITE_DATASET,
        "import polars as pl",
        "y = pl.scan_parquet('d/*/*.parquet').collect()['a'][0]",
        "t.parquet",
    ),
    "polars scan from an earlier cell": vary_files(
        WRITE_PARQUET,
        "import polars as pl; lazy = pl.scan_parquet('t.parquet')",
        "y = lazy.collect().item()",
        "t.parquet",
    ),
    "pyarrow": vary_files(
        WRITE_PARQUET,
        DEFINE_STEM + "import pyarrow.parquet as pq",
        "y = pq.read_table(stem + '.parquet').to_pydict()",
        "t.parquet",
    ),
    "pyarrow dataset from an earlier cell": vary_files(
        WRITE_DATASET,
        "import pyarrow.dataset as ds; data = ds.dataset('d')",
        "y = data.to_table().to_pydict()",
        "t.parquet",
    ),
    "DuckDB over a file": vary_files(
        WRITE_PARQUET,
        DEFINE_STEM + "import duckdb",
        "y = duckdb.sql(f\"select * from '{stem}.parquet'\").fetchall()",
        "t.parquet",
    ),
    "DuckDB database": vary_files(
        WRITE_DUCKDB,
        DEFINE_STEM + "import duckdb",
        "with duckdb.connect(stem + '.duckdb') as db: y = db.sql('from t').fetchall()",
        "t.duckdb",
    ),
    "DuckDB connection": vary_files(
        WRITE_DUCKDB,
        "import duckdb; db = duckdb.connect('t.duckdb', read_only=True)",
        "y = db.sql('from t').fetchall(); db.close()",
        "t.duckdb",
    ),
    "DuckDB in memory": vary_setup(
        "import duckdb; db = duckdb.connect(); db.execute('create table t as select @@ a')",
        "y = db.sql('from t').fetchall()",
        "`db`",
    ),
    "DuckDB's default connection": vary_setup(
        "import duckdb; duckdb.execute('create or replace table own as select @@ a')",
        "y = duckdb.sql('from own').fetchall()",
        expression="(y, duckdb.execute('drop table own') and 0)",
    ),
    "sqlite3": vary_files(
        WRITE_SQLITE,
        DEFINE_STEM + "import sqlite3",
        "y = sqlite3.connect(stem + '.db').execute('select * from t').fetchall()",
        "t.db",
    ),
    "sqlite3 connection": vary_files(
        WRITE_SQLITE,
        "import sqlite3; db = sqlite3.connect('t.db')",
        "y = db.execute('select * from t').fetchall()",
        "t.db",
    ),
    "sqlite3 in memory": vary_setup(
        "import sqlite3; db = sqlite3.connect(':memory:'); db.execute('create table t as select @@ a')",
        "y = db.execute('select * from t').fetchall()",
        "`db`",
    ),
    "memory map": vary_files(
        WRITE_NPY,
        DEFINE_STEM + IMPORT_NUMPY,
        "y = int(np.load(stem + '.npy', mmap_mode='r')[0])",
        "t.npy",
    ),
    "memory map from an earlier cell": vary_files(
        WRITE_NPY,
        IMPORT_NUMPY + "a = np.load('t.npy', mmap_mode='r')[:1]",
        "y = int(a[0])",
        "t.npy",
    ),
    "Pillow": vary_files(
        WRITE_IMAGE,
        DEFINE_STEM + "from PIL import Image",
        "y = Image.open(stem + '.png').getpixel((0, 0))",
        "t.png",
    ),
    "Pillow image not yet loaded": vary_files(
        WRITE_IMAGE,
        "from PIL import Image; image = Image.open('t.png')",
        "y = image.getpixel((0, 0))",
    ),
    "OpenCV": vary_files(
        WRITE_IMAGE, DEFINE_STEM + "import cv2", "y = cv2.imread(stem + '.png').sum()", "t.png"
    ),
    "OpenCV function imported by name": vary_files(
        WRITE_IMAGE,
        DEFINE_STEM + "from cv2 import imread\ndef load(): return imread(stem + '.png')",
        "y = load().sum()",
        "t.png",
    ),
    "OpenCV's storage": vary_files(
        "import cv2; file = cv2.FileStorage('t.yml', 1); file.write('a', @@); file.release()",
        DEFINE_STEM
        + "import cv2\ndef load(): file = cv2.FileStorage(stem + '.yml', 0); return file.getNode('a').real()",
        "y = load()",
        "t.yml",
    ),
    "a shapefile's table": vary_files(
        "import numpy, pyogrio.raw; point = numpy.array([b'\\1\\1' + bytes(19)], object)\n"
        "pyogrio.raw.write('t.shp', point, [numpy.array([@@])], ['a'], geometry_type='Point', crs='EPSG:4326')",
        DEFINE_STEM + "import pyogrio.raw",
        "y = pyogrio.raw.read(stem + '.shp')[3][0].tolist()",
        "t.dbf",
    ),
    "LightGBM dataset path": vary_files(
        "Path('t.svm').write_text('@@ 0:1 1:1\\n0 0:2 1:2\\n')",
        DEFINE_STEM + "import lightgbm",
        "y = lightgbm.Dataset(stem + '.svm', params={'verbose': -1}).construct().get_label()",
        "t.svm",
    ),
    "torch.from_file": vary_files(
        "Path('t.bin').write_bytes(bytes([@@]))",
        DEFINE_STEM + "import torch",
        "y = torch.from_file(stem + '.bin', size=1, dtype=torch.uint8).item()",
        "t.bin",
    ),
    "torch.export": vary_files(
        "import torch.export as e, torch\ne.save(e.export(torch.nn.Threshold(9, @@), (torch.ones(1),)), 't.pt2')",
        DEFINE_STEM + "import torch",
        "y = torch.export.load(stem + '.pt2').module()(torch.ones(1)).item()",
        "t.pt2",
    ),
    "a video that is opened later": vary_files(
        "import cv2, numpy; out = cv2.VideoWriter('t.avi', cv2.VideoWriter.fourcc(*'MJPG'), @@, (16, 16))\n"
        "out.write(numpy.zeros((16, 16, 3), 'u1')); out.release()",
        DEFINE_STEM + "import cv2\n"
        "def rate(): video = cv2.VideoCapture(); video.open(stem + '.avi'); return video.get(cv2.CAP_PROP_FPS)",
        "y = rate()",
        "t.avi",
    ),
    "a Parquet data set": vary_files(
        "import pyarrow as pa, pyarrow.parquet as pq; pq.write_table(pa.table({'a': [@@]}), 't.pq')",
        DEFINE_STEM + "import pyarrow.parquet as pq",
        "y = pq.ParquetDataset(stem + '.pq').read().to_pydict()",
        "t.pq",
    ),
    "a tokenizer's corpus": vary_files(
        "Path('t.txt').write_text('@@')",
        DEFINE_STEM + "import tokenizers as t\n"
        "def trained(): it = t.CharBPETokenizer(); it.train(stem + '.txt', show_progress=False); return it",
        "y = sorted(trained().get_vocab())",
        "t.txt",
    ),
    "the second of two files": vary_files(
        """Path('t.json').write_text('{"1": 0, "2": 1, "11": 2, "22": 3}'); Path('t.txt').write_text('@@ @@')""",
        DEFINE_STEM + "from tokenizers import ByteLevelBPETokenizer",
        "y = ByteLevelBPETokenizer(stem + '.json', stem + '.txt').encode('11').ids",
        "t.txt",
    ),
    "h5py": vary_files(
        WRITE_HDF5,
        DEFINE_STEM + "import h5py",
        "with h5py.File(stem + '.h5') as f: y = f['a'][0]",
        "t.h5",
    ),
    "h5py file from an earlier cell": vary_files(
        WRITE_HDF5, "import h5py; f = h5py.File('t.h5', locking=False)", "y = f['a'][0]", "t.h5"
    ),
    "zarr": vary_files(
        "import zarr; zarr.open('t.zarr', mode='w', shape=2, dtype='i4')[:] = @@",
        DEFINE_STEM + "import zarr",
        "y = zarr.open(stem + '.zarr', mode='r')[0]",
        "t.zarr",
    ),
    "zarr array from an earlier cell": vary_files(
        "import zarr; zarr.open('t.zarr', mode='w', shape=2, dtype='i4')[:] = @@",
        "import zarr; a = zarr.open('t.zarr', mode='r')",
        "y = a[0]",
        "t.zarr",
    ),
    "safetensors": vary_files(
        WRITE_TENSORS,
        DEFINE_STEM + "from safetensors.numpy import load_file",
        "y = load_file(stem + '.safetensors')",
        "t.safetensors",
    ),
    "safetensors, opened": vary_files(
        WRITE_TENSORS,
        DEFINE_STEM + "from safetensors import safe_open",
        "with safe_open(stem + '.safetensors', 'np') as f: y = f.get_tensor('a')",
        "t.safetensors",
        "--skip f",
    ),
}


def wrap_in_worker(expression, method, prelude=""):
    return f"""
        import concurrent.futures, multiprocessing
        {prelude}
        task = "(lambda stem, glob, os: {expression})('d', *map(__import__, ['glob', 'os']))"
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context({method!r})) as pool:
            y = pool.submit(eval, task, {{"__name__": "__main__"}}).result()
        """


FILE_CASES |= {
    "size of an entry": vary_files(
        "Path('d').mkdir(exist_ok=True); Path('d/t').write_text('x' * @@)",
        "import os",
        "y = [entry.stat().st_size for entry in os.scandir('d')]",
        "d/t",
    ),
    "glob in a worker": vary_files(
        "Path('d@@').touch()", "", wrap_in_worker("glob.glob(stem + '*')", "fork")
    ),
    "existence check in a worker": vary_files(
        "Path('d@@').touch()", "", wrap_in_worker("os.path.exists(stem + '2')", "spawn")
    ),
    "worker after chdir": vary_files(
        "Path('sub').mkdir(exist_ok=True); Path('sub/d1').write_text('@@')",
        "import os",
        wrap_in_worker("open(stem + '1').read()", "spawn", "os.chdir('sub')"),
    ),
}

PROCESS_CASES = {
    "environment read by a worker": vary_setup(
        "import os; os.environ['MODEL'] = '@@'",
        wrap_in_worker("os.getenv('MODEL')", "spawn"),
        "$MODEL",
    ),
    "names in the environment": vary_setup(
        "import os; os.environ['APP_@@'] = ''", "y = [k for k in os.environ if k[:4] == 'APP_']"
    ),
    "environment variable": vary_setup(
        "import os; os.environ['MODEL'] = '@@'", "y = os.environ['MODEL']", "$MODEL"
    ),
    "environment variable that was unset": RerunCase(
        "import os", "y = os.getenv('MODEL')", "y", "import os; os.environ['MODEL'] = '1'"
    ),
    "environment read by a local module": RerunCase(
        "import os, helpers; os.environ['MODEL'] = '1'",
        "y = helpers.f()",
        "y",
        "import os, helpers; os.environ['MODEL'] = '2'",
        file_setup="Path('helpers.py').write_text('import os\\ndef f(): return os.environ.get(\"MODEL\")')",
    ),
    "secret that is not sent to a service": vary_setup(
        "import os; os.environ['API_KEY'] = 'sk-0000000@@'", "y = os.environ['API_KEY'][-1]"
    ),
    "DuckDB macro": vary_setup(
        "import duckdb; db = duckdb.connect(); db.execute('create macro f() as @@')",
        "y = db.sql('select f()').fetchall()",
    ),
    "modification time": vary_files(
        "Path('t').touch(); os.utime('t', (@@, @@))",
        "import os",
        "y = os.path.getmtime('t')",
        "time of t",
    ),
    "seed of random": vary_setup("import random; random.seed(@@)", "y = random.random()", "random"),
    "seed of NumPy": vary_setup(
        IMPORT_NUMPY + "np.random.seed(@@)", "y = np.random.rand()", "random"
    ),
    "state of NumPy": vary_setup(
        IMPORT_NUMPY + "np.random.set_state(np.random.RandomState(@@).get_state())",
        "y = np.random.rand()",
    ),
    "seed of torch": vary_setup(
        "import torch; torch.manual_seed(2**60 + @@)", "y = torch.rand(1)", "random"
    ),
    "seeded only in the second run": RerunCase(
        "import random", "y = random.random()", "y", "import random; random.seed(0)"
    ),
    "drawn before the cell seeds": vary_setup(
        "import random; random.seed(@@)", "y = random.random()\nrandom.seed(0)"
    ),
    "package version": vary_setup(
        "import humanize; humanize.__version__ = '@@'", "y = humanize.__version__", "humanize"
    ),
    "another checkpoint": vary_setup(
        "import nbcheckpoint; nbcheckpoint.save('manual', x=@@)",
        "y = nbcheckpoint.load('manual')",
    ),
}

GROUPS = {
    "values": VALUE_CASES,
    "definitions": DEFINITION_CASES,
    "dynamic names": DYNAMIC_NAME_CASES,
}
GROUPS |= {"files": FILE_CASES, "process": PROCESS_CASES}
CASES = {f"{group}: {name}": case for group in GROUPS for name, case in GROUPS[group].items()}

FILE_WRITERS = {
    "text": "Path(stem).write_text('done')",
    "atomic rename": "Path('draft').write_text('done'); os.replace('draft', stem)",
    "polars": "import polars; polars.DataFrame({'a': [1]}).write_parquet(stem)",
    "pandas": "import pandas; pandas.DataFrame({'a': [1]}).to_parquet(stem)",
    "pyarrow": "import pyarrow as pa, pyarrow.parquet as pq; pq.write_table(pa.table({'a': [1]}), stem)",
    "torch": "import torch; torch.save(1, stem)",
    "torch.export": "import torch.export as e, torch; e.save(e.export(torch.nn.ReLU(), (torch.ones(1),)), stem)",
    "ORC": "import pyarrow as pa, pyarrow.orc; pa.orc.write_table(pa.table({'a': [1]}), stem)",
    # Current torch releases have no public function that creates a TorchScript module.
    "TorchScript": "import torch; torch.jit._trace.trace(torch.nn.ReLU(), torch.ones(1)).save(stem)",
    "tokenizers": "import tokenizers as t; t.Tokenizer(t.models.BPE()).save(stem)",
    "h5py": "import h5py; h5py.File(stem, 'w').close()",
    "mode by keyword": "import h5py; h5py.File(mode='w', name=stem).close()",
    "DuckDB": "import duckdb; duckdb.execute(f\"copy (select 1) to '{stem}'\"); None",
    "safetensors": "import numpy, safetensors.numpy as s; s.save_file({'a': numpy.ones(1)}, stem)",
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_changed_input_causes_a_miss(kernels, case):
    kernels.assert_misses(case)


@pytest.mark.parametrize("case", FILE_CASES.values(), ids=FILE_CASES)
def test_unchanged_file_hits(kernels, case):
    kernels.assert_hits(
        RerunCase(case.setup, case.body, "y", file_setup=case.file_setup, options=case.options)
    )


def test_feature_names_are_not_tracked_as_paths(kernels):
    body = "y = lightgbm.Dataset(np.ones((9, 1)), feature_name=['notes']).feature_name"
    file_setup = "Path('notes').mkdir(exist_ok=True); Path('notes/t').write_text('@@')"
    kernels.assert_hits(vary_files(file_setup, IMPORT_NUMPY + "import lightgbm", body))


@pytest.mark.parametrize("body", FILE_WRITERS.values(), ids=FILE_WRITERS)
def test_deleted_output_file_causes_a_miss(kernels, body):
    case = RerunCase(
        IMPORT_PATH + "a, b = 'out', '.bin'", f"stem = a + b\n{body}", "Path('out.bin').exists()"
    )
    kernels.assert_hits(case)
    case.new_file_setup, case.reason = "Path('out.bin').unlink(missing_ok=True)", "out.bin"
    kernels.assert_misses(case, same_value=True)
