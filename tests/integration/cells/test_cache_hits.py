"""A cache hit skips the cell, and produces the same state as running it."""

import pytest
from kernel_pair import RerunCase

IMPORT_NUMPY = "import numpy as np\n"
IMPORT_PANDAS = "import pandas as pd\n"
IMPORT_PATH = "import os\nfrom pathlib import Path\n"
WRITE_HELPERS = """
    Path('helpers.py').write_text('''
    import os
    LIMIT, CACHE, calls = 3, {}, 0
    def clip(x): return min(x, LIMIT)
    def cache_double(x):
        global calls
        calls += 1
        CACHE[x] = x * 2
    def unrelated(): return 1
    class Box:
        def __init__(self, x): self.x = x
    ''')
"""
EDIT_UNRELATED = (
    "p = Path('helpers.py'); p.write_text(p.read_text().replace('return 1', 'return 2'))"
)

VARIABLE_CASES = {
    "scalar input": RerunCase("x = 2", "y = x * 21", "y"),
    "changed comments and formatting": RerunCase(
        "", "y=[1,2]", "y", new_body="# two\ny = [1, 2,]\n"
    ),
    "changed line endings": RerunCase("", "y = 1\nz = 2", "(y, z)", new_body="y = 1\r\nz = 2\r\n"),
    "thread-local data that the cell sets": RerunCase(
        "import contextvars, threading; local, k = threading.local(), contextvars.ContextVar('k'); local.old = 0",
        "del local.old; local.new = [1]; k.set(2); created = threading.local(); created.a = 3",
        "(vars(local), k.get(), created.a)",
    ),
    "mutated set members and dict keys": RerunCase(
        "import dataclasses\n@dataclasses.dataclass(unsafe_hash=True)\nclass P: n: int\nps = [P(0), P(0)]; container, by = set(), {}",
        "for n, p in enumerate(ps, 1): p.n = n; container.add(p); by[p] = n\nnew = [set(ps), {(p, 1): 1 for p in ps}]",
        "[(p in container, by.get(p), p in new[0], (p, 1) in new[1]) for p in ps]",
    ),
    "named tuple from an input": RerunCase(
        "import collections; P = collections.namedtuple('P', 'n'); ps = [P(1), P(2)]",
        "best = max(ps)",
        "best is ps[1]",
    ),
    "weak dictionaries": RerunCase(
        "import weakref\nclass Node: pass\na = Node(); old = weakref.WeakKeyDictionary({a: 1})",
        "b = Node(); new = weakref.WeakValueDictionary(a=a, b=b); old[b] = 2",
        "(new['a'] is a, new['b'] is b, old[a], old[b])",
    ),
    "unrelated variable": RerunCase("x = 1; z = 1", "y = x", "y", "x = 1; z = 2"),
    "output already defined": RerunCase("", "y = 1\nz = y + 1", "(y, z)", "y = z = 9"),
    "output already had its value": RerunCase(
        "y = 1; i = 2", "y = 1\nfor i in range(3): pass", "(y, i)", "pass"
    ),
    "assigned in a loop, read after it": RerunCase(
        "last = 'older'", "for i in range(3):\n    last = i\ny = last", "y", "pass"
    ),
    "assigned in a branch that is taken": RerunCase(
        "y = 1; c = True", "if c:\n    y = 1", "y", "c = True"
    ),
    "read in a branch that is not taken": RerunCase(
        "c = False; z = 1", "y = 0\nif c:\n    y = z", "y", "c = False; z = 2"
    ),
    "assigned before the helper that reads it": RerunCase(
        "scale = 1\ndef f(): return scale", "scale = 5\ny = f()", "y", "def f(): return scale"
    ),
    "assigned after the def that reads it": RerunCase(
        "k = 0", "def f(): return k\nk = 2\ny = f()", "y", "k = 7"
    ),
    "assigned by a helper before it reads it": RerunCase(
        "model = 'older'\ndef load():\n    global model\n    model = [1]\n    model.append(2)",
        "load()",
        "model",
        "def load():\n    global model\n    model = [1]\n    model.append(2)",
    ),
    "walrus": RerunCase("n = 0", "y = [n for x in (1, 2) if (n := x * 2)]", "(y, n)", "n = 9"),
    "names bound by with, except and match": RerunCase(
        "import contextlib; a = e = m = 1",
        """
        with contextlib.nullcontext(1) as a: y = a
        try: 1 / 0
        except ZeroDivisionError as e: z = str(e)
        match [1]:
            case [m]: w = m
        """,
        "(a, m, y, z, w, 'e' in globals())",
        "import contextlib; e = 5",
    ),
    "variable name inside a string": RerunCase(
        "label = 1", "y = {'label': 'the label'}", "y", "label = 2"
    ),
    "helper at another line number": RerunCase(
        "def f(): return 1", "y = f()", "y", "a = 0\n\ndef f(): return 1"
    ),
    "reformatted helper": RerunCase(
        "def f(x):\n    try: return [x, 1]\n    except KeyError: pass",
        "y = f(1)",
        "y",
        "def f(x):\n    # why\n    try:\n        return [\n x,\n 1]\n    except KeyError:\n        pass",
    ),
    "sets under another hash seed": RerunCase(
        "stop = {'words': {'the', 'a', 'of', 'and'}, 'pairs': {('a', 1), ('b', None), frozenset('xy')}}\n"
        "def keep(w): return w in {'x', 'y', 'z'}",
        "y = len(stop['words']) + keep('x')",
        "y",
    ),
    "equal but distinct strings": RerunCase(
        "a = ['xy', 'xy']", "y = len(a)", "y", "a = ['xy', ''.join('xy')]"
    ),
    "cycle": RerunCase("a = [1]; a.append({'a': a})", "y = len(a)", "y"),
    "deeply nested input": RerunCase(
        "chain = None\nfor n in range(100_000): chain = [n, chain]", "y = chain[0]", "y"
    ),
    "equal frames built two ways": RerunCase(
        IMPORT_PANDAS + "df = pd.DataFrame({'a': [1.0], 'b': [2.0]})",
        "y = float(df.to_numpy().sum())",
        "y",
        IMPORT_PANDAS + "df = pd.DataFrame({'a': [1.0]}); df['b'] = [2.0]",
    ),
    "cached helper": RerunCase(
        "import functools\n@functools.cache\ndef f(x): return x + 1", "y = f(1)", "y"
    ),
    "client that holds a lock": RerunCase(
        """
        import threading
        class Client:
            def __init__(self): self.model, self.lock = 'small', threading.Lock()
            def ask(self, text):
                with self.lock: return self.model + text
        client = Client()
        """,
        "y = client.ask('!')",
        "y",
    ),
    "logger": RerunCase(
        "import logging; log = logging.getLogger('app')", "log.debug('x')\ny = [log]", "y[0] is log"
    ),
    "ignored variable": RerunCase(
        "x = 1; verbose = 0",
        "y = x or verbose",
        "y",
        "x = 1; verbose = 1",
        options="--ignore verbose",
    ),
    "ignored variable that changes": RerunCase(
        "log = []; run = {'log': log}",
        "log.append(1)",
        "(run, run['log'] is log)",
        options="--ignore log",
    ),
    "ignored model and its optimizer": RerunCase(
        "import torch; m = torch.nn.Linear(1, 1); opt = torch.optim.SGD(m.parameters(), 1)",
        "m.weight.data.fill_(7)\nother = torch.optim.SGD(m.parameters(), 1)",
        "(m.weight.item(), [o.param_groups[0]['params'][0] is m.weight for o in (opt, other)])",
        options="--ignore m,random",
    ),
    "ignored variable with a different structure": RerunCase(
        "log = [{}]; run = [log]",
        "log[:] = [[1]]\ny = [log]",
        "(run, y[0] is log)",
        "log = []; run = [log]",
        options="--ignore log",
    ),
    "fitted vectorizer": RerunCase(
        "from sklearn.feature_extraction.text import TfidfVectorizer as V; v = V(stop_words=['a']).fit(['cat dog'])",
        "y = v.transform(['cat']).sum()",
        "y",
    ),
    "settings of a generative model": RerunCase(
        "import transformers as t; c = t.GenerationConfig.from_model_config(t.GPT2Config())",
        "y = c.bos_token_id",
        "y",
    ),
    "objects that cache when they are read": RerunCase(
        IMPORT_PANDAS
        + "from scipy.spatial import cKDTree; import torch; spans = pd.interval_range(0, 3); tree = cKDTree([[0], [2]]);"
        "groups = pd.DataFrame({'a': [1], 'b': [2]}).groupby('a'); s = torch.eye(2).to_sparse_csr()",
        "y = spans.get_loc(1.5), tree.query([3]), groups.b.sum().tolist(), s.to_dense().sum()",
        "y",
    ),
    "ignored variable that an output holds": RerunCase(
        "import socket; connection = socket.socket()",
        "y = [connection]",
        "y[0] is connection",
        options="--ignore connection",
    ),
}

FILE_CASES = {
    "file rewritten with the same content": RerunCase(
        IMPORT_PATH,
        "y = Path('t.txt').read_text()",
        "y",
        file_setup="Path('t.txt').write_text('same')",
        new_file_setup="Path('t.txt').write_text('same')",
    ),
    "new file that the pattern does not match": RerunCase(
        IMPORT_PATH + "import glob",
        "y = len(list(Path('d').glob('*.txt'))), glob.glob('d/*.txt'), len(list(Path().rglob('*.txt')))",
        "y",
        file_setup="os.mkdir('d'); Path('d/1.txt').touch()",
        new_file_setup="Path('d/2.csv').touch()",
    ),
    ".ipynb_checkpoints directory": RerunCase(
        IMPORT_PATH,
        "y = os.listdir()",
        "'a' in y",
        file_setup="Path('a').touch()",
        new_file_setup="os.mkdir('.ipynb_checkpoints')",
    ),
    "closed file is not modified": RerunCase(
        IMPORT_PATH,
        "with open('out.txt', 'w') as f:\n    f.write('kept')",
        "(f.closed, f.name, Path('out.txt').read_text())",
    ),
    "file written and read back": RerunCase(
        IMPORT_PATH + IMPORT_PANDAS,
        """
        if not os.path.exists('out'): os.makedirs('out/deep')
        pd.DataFrame({'a': [1]}).to_csv('out/t.csv')
        pd.DataFrame({'a': [2]}).to_parquet('out/t.parquet')
        y = int(pd.read_csv('out/t.csv').a[0] + pd.read_parquet('out/t.parquet').a[0])
        """,
        "y",
    ),
    "file appended to": RerunCase(
        IMPORT_PATH, "with open('log', 'a') as f: f.write('x')", "Path('log').read_text()"
    ),
    "temporary files": RerunCase(
        IMPORT_PATH + "import tempfile",
        """
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, 'a').write_text('1')
            y = os.listdir(directory), Path(directory, 'a').read_text()
        """,
        "y",
    ),
    "database that the cell creates": RerunCase(
        "import sqlite3",
        """
        db = sqlite3.connect('t.db')
        db.execute('create table t as select 1 a'); db.commit()
        y = db.execute('select * from t').fetchall()
        db.close()
        """,
        "y",
    ),
    "log file whose name is in a variable": RerunCase(
        "import logging; LOG = 'run.log'; log = logging.Logger('app'); log.addHandler(logging.FileHandler(LOG)); log.error('up')",
        "y = len(LOG)",
        "y",
    ),
    "ignored file": RerunCase(
        IMPORT_PATH,
        "y = len(Path('t').read_text())",
        "y",
        file_setup="Path('t').write_text('a')",
        new_file_setup="Path('t').write_text('b')",
        options="--ignore t",
    ),
}

MODULE_CASES = {
    "another function of the module changed": RerunCase(
        "import helpers",
        "y = helpers.clip(9)",
        "y",
        file_setup=WRITE_HELPERS,
        new_file_setup=EDIT_UNRELATED,
    ),
    "state changed in a module": RerunCase(
        "from helpers import cache_double, CACHE; import helpers",
        "cache_double(2)",
        "(CACHE, helpers.calls, helpers.CACHE is CACHE)",
        file_setup=WRITE_HELPERS,
    ),
    "instances of a class that has since been reloaded": RerunCase(
        "import helpers; old = helpers.Box(1)",
        "y = type(old)(2)",
        "(type(y) is type(old), type(y) is helpers.Box)",
        "import helpers, importlib; old = helpers.Box(1); importlib.reload(helpers);",
        file_setup=WRITE_HELPERS,
    ),
    "slots, sets and named tuples changed in place": RerunCase(
        "import collections, dataclasses\n@dataclasses.dataclass(slots=True)\nclass P: a: int; b: object = None\n"
        "T = collections.namedtuple('T', 'items'); p, seen, t = P(1), {8}, T([]); container = [p, seen, t]",
        "p.a = 2; del p.b; seen.add(0); t.items.append(p); y = T(seen)",
        "(container[0].a, hasattr(p, 'b'), list(container[1]), container[2].items[0] is p, y.items is seen, type(y) is T)",
    ),
    "mutated ignored tuple with a different structure": RerunCase(
        "log = ([],)", "log[0].append(1)", "log[0]", "log = ([], [])", options="--ignore log"
    ),
    "regular expression matches": RerunCase(
        "import re; text = 'a1 b22 c333'",
        "matches = [*re.finditer(r'([a-z])(?P<n>\\d+)', text), re.fullmatch('a.*?', text), re.compile('b').search(text, 2)]",
        "[(m.regs, m.groupdict(), m.pos, m.lastgroup) for m in matches]",
    ),
    "module imported by the cell": RerunCase(
        "",
        "import helpers\nfrom helpers import Box, CACHE\nhelpers.cache_double(1)\ny = Box(helpers.clip(9))",
        "(y.x, type(y) is helpers.Box, CACHE, CACHE is helpers.CACHE, helpers.calls)",
        file_setup=WRITE_HELPERS,
        new_file_setup=EDIT_UNRELATED,
    ),
    "module that only the first kernel had imported": RerunCase(
        "import helpers",
        "import helpers\ny = helpers.clip(9)",
        "y",
        "pass",
        file_setup=WRITE_HELPERS,
    ),
    "module imported by a helper": RerunCase(
        "def f():\n    from helpers import cache_double\n    cache_double(3)",
        "f()",
        "__import__('helpers').CACHE",
        file_setup=WRITE_HELPERS,
    ),
    "module matches through sys.path": RerunCase(
        "import sys",
        "sys.path.insert(0, 'src')\nimport deep\ny = deep.f()",
        "(y, sys.path[0], deep.f())",
        file_setup="os.mkdir('src'); Path('src/deep.py').write_text('def f(): return 4')",
    ),
    "module attribute set": RerunCase(
        "import helpers", "helpers.LIMIT = 1", "helpers.clip(9)", file_setup=WRITE_HELPERS
    ),
    "imports": RerunCase(
        "", "import xml.dom.minidom\nfrom math import tau", "(hasattr(xml.dom, 'minidom'), tau)"
    ),
    "star import": RerunCase("from string import *", "from string import *", "digits", "pass"),
    "object owned by a library": RerunCase(
        "import sys", "from sys import modules", "modules is sys.modules"
    ),
}

PROCESS_CASES = {
    "unseeded randomness": RerunCase("import random", "y = random.random()", "0 <= y < 1"),
    "seeded random stream continues": RerunCase(
        IMPORT_NUMPY + "np.random.seed(0)",
        "y = np.random.randint(1000)",
        "(y, np.random.randint(1000))",
    ),
    "seeded by the cell": RerunCase(
        "import random; random.seed(5)",
        "random.seed(1)\ny = random.random()",
        "(y, random.random())",
        "import random",
    ),
    "seeded and not drawn from": RerunCase(
        "import random; random.seed(1)", "y = 1", "random.random()", "import random; random.seed(2)"
    ),
    "seeded torch": RerunCase(
        "import torch; torch.manual_seed(0)", "y = torch.rand(2)", "(y, torch.rand(2))"
    ),
    "unseeded torch": RerunCase("import torch", "y = torch.rand(2)", "y.shape"),
    "functions of the global generators": RerunCase(
        "from random import random, seed; from numpy.random import rand; seed(3)",
        "y = random(), rand() < 1\ndraw = random",
        "(y, draw(), random())",
    ),
    "generator instances": RerunCase(
        IMPORT_NUMPY
        + "import random; a = random.Random(1); b = np.random.default_rng(1); c = np.random.RandomState(1)",
        "y = a.random(), b.random(), c.rand()",
        "(y, a.random(), b.random(), c.rand())",
    ),
    "environment set and unset": RerunCase(
        "import os; os.environ['OLD'] = os.environ['SAME'] = '1'",
        "os.environ['NEW'] = '2'; os.environ['SAME'] = '1'; del os.environ['OLD']",
        "[os.environ.get(name) for name in ('OLD', 'NEW', 'SAME')]",
        "import os; os.environ['OLD'] = '1'",
    ),
    "unread environment variable": RerunCase(
        "import os; os.environ['A'] = '1'",
        "y = os.getenv('B')",
        "y",
        "import os; os.environ['A'] = '2'",
    ),
    "working directory change": RerunCase(
        IMPORT_PATH,
        "os.chdir('d')\ny = Path('t').read_text()",
        "(y, Path.cwd().name)",
        file_setup="os.mkdir('d'); Path('d/t').write_text('1')",
    ),
    "top-level await": RerunCase("import asyncio", "y = await asyncio.sleep(0, 7)", "y"),
    "magics and commands": RerunCase(
        "x = 2",
        "%time y = x * 2\nz = !echo {x}\n%env COLOUR=red",
        "(y, list(z), __import__('os').environ['COLOUR'])",
    ),
    "finished executor": RerunCase(
        "from concurrent.futures import ThreadPoolExecutor",
        "with ThreadPoolExecutor(2) as pool:\n    futures = [pool.submit(abs, n) for n in (-1, -2)]\n    y = [f.result() for f in futures]",
        "(y, [f.result() for f in futures])",
    ),
}

MUTATION_CASES = {
    "list referenced by a dict": RerunCase(
        "log = []; run = {'log': log}", "log.append(1)", "(run, run['log'] is log)"
    ),
    "nested set": RerunCase(
        "a = {'b': [{'c': set()}]}; c = a['b'][0]['c']", "a['b'][0]['c'].add(1)", "(a, c)"
    ),
    "removed and then mutated": RerunCase(
        "x = [1]; todo = [x]", "todo.pop().append(2)", "(x, todo)"
    ),
    "replaced by an equal one": RerunCase("x = [1]; a = [x]", "a[0] = [1]", "a[0] is x"),
    "changed, and then rebound": RerunCase(
        "a = [1]; same = a", "a.append(2)\na = None", "(a, same)"
    ),
    "new object in an input and an output": RerunCase(
        "log = []", "row = {}\nlog.append(row)", "log[0] is row"
    ),
    "through a helper": RerunCase(
        "def train(m): m['w'] += 1; return 5\nmodel = {'w': 0}",
        "score = train(model)",
        "(score, model)",
    ),
    "standard containers": RerunCase(
        """
        from collections import *; import array, io
        values = [deque([1], 2), Counter('ab'), OrderedDict(a=1, b=2), defaultdict(list), bytearray(b'a'),
                array.array('i', [1]), io.StringIO(), ChainMap({}), UserList([1]), iter([1, 2, 3])]
        container = list(values)
        """,
        """
        d, c, o, dd, b, a, s, m, u, it = values
        d.extend([2, 3]); c.update('bc'); o.move_to_end('a'); dd['k'].append(1); b += b'c'
        a.append(2); s.write('x'); m['k'] = 1; u.append(2); next(it)
        """,
        "(container[:6], container[6].getvalue(), container[7:9], list(container[9]), dd['new'])",
    ),
    "subclasses of containers": RerunCase(
        "class L(list): pass\nclass D(dict): pass\nclass S(set): pass\nvalues = L([1]), D(a=1), S([1])",
        "values[0].pop(); values[0].note = 1; del values[1]['a']; values[1]['b'] = 2; values[2].add(2)",
        "(values, vars(values[0]))",
    ),
    "attributes set and deleted": RerunCase(
        "class A:\n    def __init__(self): self.a = self.b = 1\nx = A(); v = vars(x)",
        "del x.a\nx.c = 2",
        "(vars(x), v is vars(x))",
    ),
    "slots": RerunCase(
        "class A:\n    __slots__ = 'a', 'b'\nx = A(); x.a = 1; same = x",
        "del x.a\nx.b = [2]",
        "(hasattr(same, 'a'), same.b)",
    ),
    "object with __reduce__": RerunCase(
        """
        class A:
            def __init__(self, n): self.n = n
            def __reduce__(self): return A, (self.n,)
        x = A(1); same = x
        """,
        "x.n = 2",
        "same.n",
    ),
    "class attribute": RerunCase(
        "class A:\n    count = 0\n    def __init__(self): A.count += 1",
        "x = A()",
        "(A.count, type(x) is A)",
    ),
    "closure": RerunCase(
        "def counter():\n    n = 0\n    def bump():\n        nonlocal n\n        n += 1\n        return n\n    return bump\nbump = counter()",
        "y = bump()",
        "(y, bump())",
    ),
    "mutable default": RerunCase(
        "def f(x, seen=[]):\n    seen.append(x)\n    return seen", "y = f(1)", "(f(2), y)"
    ),
    "global set by a helper": RerunCase(
        "calls = 0\ndef ask():\n    global calls\n    calls += 1", "ask(); ask()", "calls"
    ),
    "globals updated": RerunCase("", "globals().update(y=1)\nexec('z = 2')", "(y, z)"),
    "array with a view": RerunCase(
        IMPORT_NUMPY + "a = np.zeros(4); head = a[:2]", "a += 1", "head"
    ),
    "array, changed through its view": RerunCase(
        IMPORT_NUMPY + "a = np.zeros(4); head = a[::2]", "head += 1", "a"
    ),
    "large array and its view, both inputs": RerunCase(
        IMPORT_NUMPY + "a = np.zeros(100_000); tail = a[5:]",
        "tail += 1\ny = a.sum()",
        "(y, a.sum(), a[:7], tail.base is a)",
    ),
    "array made read-only": RerunCase(
        IMPORT_NUMPY + "a = np.zeros(2)", "a.setflags(write=False)", "a.flags.writeable"
    ),
    "attribute that __getstate__ omits": RerunCase(
        "class A:\n    def __getstate__(self): return {}\na = A()", "a.k = 5", "a.k"
    ),
    "list with an iterator over it": RerunCase(
        "a = [1]", "a += [2, 3]\nit = iter(a); next(it); next(it)", "list(it)"
    ),
    "column added": RerunCase(
        IMPORT_PANDAS + "df = pd.DataFrame({'a': [1]}); same = df",
        "df['b'] = df.a + 1",
        "(same.b.tolist(), same is df)",
    ),
}

OUTPUT_CASES = {
    "outputs that share an object": RerunCase("", "a = [1]; b = {'a': a}", "b['a'] is a"),
    "plain value that an object holds": RerunCase(
        "class A: pass", "a = [1]; b = A(); b.a = a", "b.a is a"
    ),
    "output that holds an input": RerunCase("cfg = {}", "run = [cfg]", "run[0] is cfg"),
    "output that is part of an input": RerunCase(
        "cfg = {'a': [1]}; t = (1, 2)", "a = cfg['a']; u = t", "(a is cfg['a'], u is t)"
    ),
    "output that holds a live handle": RerunCase(
        "import socket; connection = socket.socket()",
        "agent = {'connection': connection}",
        "agent['connection'] is connection",
    ),
    "values that JSON cannot represent": RerunCase(
        "",
        "a = (1, 2); b = {1: 2}; c = float('nan'); d = 2**70; e = [-0.0, 1.0, True]; f = '\\ud83d\\ude00'; g = b'x'",
        "ascii((a, b, c, d, e, f, g))",
    ),
    "equal arrays are not aliased": RerunCase(
        IMPORT_NUMPY, "a = np.ones(500_000); b = np.ones(500_000)", "(a.fill(7), b[0])"
    ),
    "view of an input": RerunCase(
        IMPORT_NUMPY + "a = np.arange(12.0).reshape(3, 4)",
        "v = a[1:, ::-2]; w = a.ravel()[5:]",
        "(a.fill(7), v, w)",
    ),
    "view of an input with a different memory layout": RerunCase(
        IMPORT_NUMPY + "a = np.arange(12.0).reshape(3, 4)[:, :3]",
        "v = a[1:, 1]",
        "(v.tolist(), a.fill(7), v)",
        IMPORT_NUMPY + "a = np.arange(12.0).reshape(3, 4)[:, :3].copy()",
    ),
    "outputs that are views": RerunCase(
        IMPORT_NUMPY,
        "a = np.zeros((400, 400)); t = a.T; small = np.zeros(4); rows = [small[:3], small[1:]]; del small",
        "(a[0].fill(1), t[:2, :2], rows[0].fill(2), rows[1])",
    ),
    "arrays of every dtype and layout": RerunCase(
        IMPORT_NUMPY,
        """
        n = np.arange(300_000)
        values = [n.astype(t) for t in ('>i4', 'f2', 'c16', 'M8[s]', 'm8[ms]', 'U7', 'S6', '?', 'g', 'O', 'T')]
        values += [np.asfortranarray(n.reshape(500, 600)), (n + 0)[::2], np.zeros((0, 3)), np.array(5),
                 np.rec.fromarrays([n, n / 2], names='a,b'), np.broadcast_to(np.arange(3), (4, 3))]
        """,
        "[(a.dtype, a.shape, a.flags.writeable, a.flags.fnc, a.ravel()[-2:], type(a)) for a in values]",
    ),
    "instance of a notebook class": RerunCase(
        "from dataclasses import dataclass\n@dataclass\nclass Label:\n    name: str",
        "y = {'first': Label('cat')}",
        "(isinstance(y['first'], Label), y['first'] == Label('cat'))",
    ),
    "instance of a shadowed class": RerunCase(
        "class A: pass\nx = A()\nclass A: pass",
        "y = type(x)()",
        "(type(y) is type(x), type(y) is A)",
    ),
    "classes that the cell defines": RerunCase(
        "import abc, dataclasses, enum, typing\nclass Base(abc.ABC):\n    def f(self): return 1",
        """
        @dataclasses.dataclass(slots=True)
        class A:
            x: list = dataclasses.field(default_factory=list)
        class B(Base):
            def f(self): return super().f() + 1
            @property
            def p(self): return 3
        class Planet(enum.Enum):
            EARTH = TERRA = (1, 2)
            def __init__(self, mass, radius): self.mass = mass
        class P(typing.NamedTuple):
            x: int
        y = A(), B(), Planet.EARTH, P(1)
        """,
        "(y[0], A(), hasattr(y[0], '__dict__'), y[1].f(), B().p, isinstance(y[1], Base), y[2] is Planet.TERRA, y[2].mass, "
        "y[3], type(y[3]) is P, dataclasses.fields(A)[0].default is dataclasses.MISSING)",
    ),
    "function sees later globals": RerunCase(
        "k = 1", "f = lambda: k", "(globals().update(k=5), f())"
    ),
    "functions that the cell defines": RerunCase(
        "import functools, inspect; seen = []",
        """
        @functools.lru_cache(maxsize=3)
        def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
        def log(x, into=seen, *, k=2): into.append(x * k)
        def pair():
            n = []
            return (lambda: n.append(1)), (lambda: len(n))
        add, count = pair()
        """,
        "(fib(30), fib.cache_info().maxsize, log(1), seen, add(), count(), inspect.getsource(log))",
    ),
    "exception with a custom constructor": RerunCase(
        "class Failed(Exception):\n    def __init__(self, a, b): super().__init__(a); self.b = b",
        "y = Failed(1, 2)",
        "(y, y.b)",
    ),
    "deleted variable": RerunCase("raw = [1]", "y = raw[0]\ndel raw", "'raw' in globals()"),
    "variable created and deleted": RerunCase(
        "", "tmp = 1\ndel tmp", "'tmp' in globals()", "tmp = 2"
    ),
    "last expression": RerunCase("data = [1]", "data", "_ is data"),
}

GROUPS = {
    "variables": VARIABLE_CASES,
    "files": FILE_CASES,
    "modules": MODULE_CASES,
    "process": PROCESS_CASES,
}
GROUPS |= {"mutations": MUTATION_CASES, "outputs": OUTPUT_CASES}
CASES = {f"{group}: {name}": case for group in GROUPS for name, case in GROUPS[group].items()}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_cell_is_restored(kernels, case):
    kernels.assert_hits(case)
