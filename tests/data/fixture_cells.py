"""The cells that wrote the stores in this directory. `write_fixture.py` runs them.

A stored checkpoint is keyed by its cell's text, so a cell must not change while its store exists.
"""

LOCAL_MODULE = """
def double(number):
    return 2 * number

def make_offset(offset):
    return lambda number: double(number) + offset

class Ruler:
    def __init__(self, length):
        self.length = length
    def measure(self):
        return double(self.length)
"""

IMPORTS = """
import abc, asyncio, collections, concurrent.futures, contextlib, dataclasses, enum, functools
import io, ipaddress, random, re, sqlite3, threading, typing, weakref
import numpy as np, pydantic
import nbcheckpoint, local_module
"""

FUNCTIONS = '''
SCALE = 10
square = lambda x: x * x
increment, decrement = lambda x: x + 1, lambda x: x - 1
curried = lambda x: lambda y: x * 10 + y
operations = {
    "negate": lambda x: -x,
    "clamp": lambda x, low=0, *, high=5: max(
        low, min(x, high)
    ), "scale": lambda x: x * SCALE,
}
sort_descending = functools.partial(
    sorted,
    key=lambda x: -x,
)
multipliers = [lambda x, factor=factor: x * factor for factor in (2, 3)]

def make_adder(first):
    def bind_second(second):
        def add(third):
            return first + second + third
        return add
    return bind_second
add_three = make_adder(1)(2)

def make_counter():
    count = 0
    def advance():
        nonlocal count
        count += 1
        return count
    return advance, lambda: count
advance_counter, read_counter = make_counter()
advance_counter()

def make_factorial():
    def compute(n):
        return 1 if n < 2 else n * compute(n - 1)
    return compute
factorial = make_factorial()

def repeat_call(count):
    def decorate(function):
        @functools.wraps(function)
        def wrapper(value):
            for _ in range(count):
                value = function(value)
            return value
        return wrapper
    return decorate

@repeat_call(
    2
)
def append_mark(text):
    """Append a mark."""
    return text + "é"

@functools.lru_cache(maxsize=32)
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

def count_down(start):
    yield from range(start, 0, -1)

async def add_async(a, b):
    await asyncio.sleep(0)
    return a + b

async def stream_items(count):
    for index in range(count):
        yield index

@contextlib.contextmanager
def open_scope(name):
    yield name.upper()

def format_row(values: list[int], separator: str = ",", *, width: int | None = 2) -> str:
    return separator.join(f"{value:{width}}" for value in values)
format_row.unit = "cm"

def get_first[T](items: list[T]) -> T:
    return items[0]

def finish_early(log):
    try:
        return "result"
    finally:
        log.append("closed")

module_function, module_closure = local_module.double, local_module.make_offset(1)
'''

CLASSES = """
class Shape(abc.ABC):
    sides: int = 0
    def __init__(self, name):
        self.__name = name
    def describe(self):
        return f"{self.__name}:{self.sides}"
    @abc.abstractmethod
    def get_area(self): ...

class Square(Shape):
    sides = 4
    get_perimeter = lambda self: self.sides * self.__size
    class Style:
        def get_color(self):
            return "red"
    def __init__(self, size):
        super().__init__("square")
        self.__size = size
    def describe(self):
        return super().describe() + "!"
    def get_area(self):
        return self.__size ** 2
    def make_getter(self):
        return lambda: self.__size
    @property
    def size(self):
        return self.__size
    @size.setter
    def size(self, size):
        self.__size = size
    @functools.cached_property
    def diagonal_squared(self):
        return 2 * self.get_area()
    @classmethod
    def make_unit(cls):
        return cls(1)
    @staticmethod
    def get_angle():
        return 90

class Slotted:
    __slots__ = ("x", "y")
    def __init__(self, x):
        self.x = x
    def get_double(self):
        return 2 * self.x

@dataclasses.dataclass(order=True)
class Sample:
    weight: float
    tags: list[str] = dataclasses.field(default_factory=lambda: ["new"])
    def __post_init__(self):
        self.weight = float(self.weight)

@dataclasses.dataclass(frozen=True)
class Config:
    rate: float = 0.5
    depth: int = 2

@dataclasses.dataclass(slots=True)
class Pixel:
    level: int

class Point(typing.NamedTuple):
    x: int
    y: int = 0
    def get_norm(self):
        return abs(self.x) + abs(self.y)

Pair = collections.namedtuple("Pair", "left right", defaults=[9])

class Color(enum.Enum):
    RED = 1
    GREEN = 2
    def get_label(self):
        return self.name.lower()

class Permission(enum.IntFlag):
    READ = 1
    WRITE = 2

class Account(pydantic.BaseModel):
    name: str
    balance: int = 0
    @pydantic.field_validator("name")
    @classmethod
    def strip_name(cls, name):
        return name.strip()
    def get_summary(self):
        return f"{self.name}={self.balance}"

class ParseError(Exception):
    def __init__(self, line, column):
        super().__init__(f"{line}:{column}")
        self.line = line

class DoublingList(list):
    def append(self, item):
        super().append(2 * item)

def make_class(greeting):
    class Greeter:
        def greet(self):
            return greeting
    return Greeter
"""

INSTANCES = """
shape, slotted, sample, config, pixel = Square(3), Slotted(4), Sample(2), Config(0.1), Pixel(7)
point, pair, color, permission = Point(3, -4), Pair(1), Color.GREEN, Permission(3)
account, parse_error = Account(name=" a ", balance=5), ParseError(3, 7)
doubling = DoublingList([1]); doubling.append(2)
greeter, ruler = make_class("hello")(), local_module.Ruler(4)
bound_method, size_getter, registry = shape.get_area, shape.make_getter(), {config: shape}
"""

STEPS = """
@nbcheckpoint.step(version=2, expires="36500d", ignore=["verbose"])
def make_zeros(count, verbose=False):
    return np.zeros(count, "u1")

@nbcheckpoint.step
async def triple_async(number):
    return 3 * number

@nbcheckpoint.step
def make_scaler(factor):
    return lambda x: x * factor

def load_rows(results):
    return [1, 2, 3]

def sum_rows(results):
    return sum(results["load_rows"])

pipeline = nbcheckpoint.Pipeline("totals", [load_rows, sum_rows], keep=True)
"""

CALLS = """
make_zeros(3), make_zeros(4), make_zeros(2**22), make_scaler(5)
nbcheckpoint.map(abs, [-1, -2]);
"""

SAVE_STEPS = """
nbcheckpoint.save("saved_steps", make_zeros=make_zeros, triple_async=triple_async, pipeline=pipeline)
"""

SAVE_API = """
from nbcheckpoint import errors
from nbcheckpoint.engine.migrating import MigrationError
from nbcheckpoint.state.scopes import UNBOUND
from nbcheckpoint.state.secrets import MissingSecret
error_classes = [
    errors.CheckpointError, errors.Stop, errors.CheckpointPaused, errors.RequirementFailed,
    errors.DamagedError, errors.ReplacedError, errors.UntrustedError, errors.NewerFormatError,
    errors.RemoteError, MigrationError, MissingSecret,
]
nbcheckpoint.save(
    "api",
    unbound_marker=[UNBOUND],
    error_classes=[*error_classes, nbcheckpoint.PipelineError],
    error_instances=[error_class("message") for error_class in error_classes],
    pipeline_error=nbcheckpoint.PipelineError("message", "sum_rows", {"load_rows": [1]}),
    api_functions=[getattr(nbcheckpoint, name) for name in (
        "save", "load", "spend", "step", "map", "migration",
        "load_ipython_extension", "unload_ipython_extension",
    )],
)
del errors, error_classes, MigrationError, MissingSecret, UNBOUND
"""

SAVE_SOURCELESS = """
exec("def generated(x):\\n    return x + 100")
nbcheckpoint.save("sourceless", generated=generated, with_source=lambda x: x + 1, numbers={1, 2})
del generated
"""

FUNCTION_NAMES = """SCALE square increment decrement curried operations sort_descending multipliers
make_adder add_three advance_counter read_counter factorial append_mark fibonacci count_down add_async
stream_items open_scope format_row get_first finish_early module_function module_closure""".split()  # noqa: SIM905
CLASS_NAMES = """Shape Square Slotted Sample Config Pixel Point Pair Color Permission Account
ParseError DoublingList""".split()  # noqa: SIM905
INSTANCE_NAMES = """shape slotted sample config pixel point pair color permission account parse_error
doubling greeter ruler bound_method size_getter registry""".split()  # noqa: SIM905
SAVE_DEFINITIONS = "nbcheckpoint.save('saved', {})".format(
    ", ".join(f"{name}={name}" for name in FUNCTION_NAMES + CLASS_NAMES + INSTANCE_NAMES)
)

DEFINITIONS_CELL = "%%checkpoint definitions\nwork()" + FUNCTIONS + CLASSES + INSTANCES
INSTANCES_CELL = "%%checkpoint instances\nwork()" + INSTANCES

VALUES_CELL = """%%checkpoint values
work()
grid = np.arange(12).reshape(3, 4)
column, constant = grid[:, 1], np.arange(3)
constant.flags.writeable = False
masked = np.ma.masked_array([1, 2, 3], [0, 1, 0])
mapped = np.memmap("mapped.bin", "u1", "r")
numbers, prices = [1, 2, 3], {"a": 1, "b": 2}
list_iterator, dict_iterator = iter(numbers), iter(prices.items())
next(list_iterator), next(dict_iterator)
target = {1, 2}
reference, match = weakref.ref(target), re.search(r"(\\d+)", "ab 12")
with io.StringIO() as closed_buffer, open("mapped.bin", "rb") as closed_file:
    pass
future = concurrent.futures.Future(); future.set_result(42)
locks = [threading.Lock(), threading.RLock()]
print("computed")
"""

# These inputs hold no function or class, so their fingerprints are the same on every Python version.
# An adopted checkpoint applies its patches only if the fingerprints match. For the same reason
# the cell does not call `work`: `python_version` shows that it did not run again.
PATCH_INPUTS = """
items, members, counts = [1], {1}, {"a": 1}
groups, queue, buffer = collections.defaultdict(list), collections.deque([1], 3), bytearray(b"ab")
closure_cell = __import__('types').CellType(0)
generator, array, cached = random.Random(0), np.zeros(3), {0}
cache, thread_state = weakref.WeakValueDictionary(), threading.local()
networks = [ipaddress.ip_network("192.0.2.0/24")]; networks[0].hostmask
connection = sqlite3.connect(":memory:")
"""

PATCHES_CELL = """%%checkpoint patches
import sys; python_version = sys.version_info[:2]
items.append(2); members.add(2); counts["b"] = 2; groups["a"].append(1)
queue.append(2); buffer.extend(b"c"); closure_cell.cell_contents = 5
generator.seed(7); array[1] = 5
cached.add(1); cache["key"] = cached; thread_state.user = "a"
networks.append(None); connection.close()
"""

DEFINITION_PATCH_INPUTS = """
class Record:
    __slots__ = ("kept", "removed")
    def __getattr__(self, name):
        raise AttributeError(name)
class Settings:
    limit = 1
class Level(enum.Enum):
    LOW = 1
class History(list):
    def append(self, item):
        super().append(2 * item)
def make_tally():
    total = 0
    def add(amount):
        nonlocal total
        total += amount
        return total
    return add
history, tally, record = History([1]), make_tally(), Record()
record.kept = record.removed = 1
"""

DEFINITION_PATCHES_CELL = """%%checkpoint definition_patches
work()
history.append(2); tally(5)
record.kept = 2; del record.removed
Settings.limit = 2; Level.LOW.label = "low"
"""

LOOP_INPUTS = """
from tqdm import tqdm
weights, totals = {"a": 1, "b": 2, "c": 3, "d": 4}, [0]
"""

LOOP_CELL = """%%checkpoint loop --pause-after 3
out, transform = [], lambda x: x * x
for key, weight in tqdm(weights.items()):
    work(key)
    out.append(transform(weight)); totals[0] += weight
"""

LIBRARY_INPUTS = """
import pandas as pd, polars as pl, torch, matplotlib.pyplot as plt
from PIL import Image
torch.manual_seed(0)
pandas_frame, polars_frame = pd.DataFrame({"a": [1, 2]}), pl.DataFrame({"a": [1, 2]})
image, tensor, reshaped = Image.new("L", (2, 2)), torch.zeros(2), torch.zeros(2)
reshaped_view, torch_generator = reshaped[:1], torch.Generator()
lazy_layer = torch.nn.LazyLinear(1)
"""

LIBRARY_PATCHES_CELL = """%%checkpoint library_patches
work()
pandas_frame["b"] = [3, 4]; polars_frame[0, "a"] = 9
image.putpixel((1, 0), 200); tensor.add_(2); reshaped.add_(3).unsqueeze_(0)
torch_generator.manual_seed(7)
lazy_layer(torch.ones(3)); torch.nn.init.constant_(lazy_layer.weight, 2.0);
"""

LIBRARY_VALUES_CELL = """%%checkpoint library_values
work()
class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor([1.0, 2.0]))
    def forward(self, x):
        return (self.weight * x).sum()
network = Network()
loss = network(torch.tensor([3.0, 4.0])); loss.backward()
normalized = torch.nn.Linear(2, 1, bias=False); torch.nn.init.constant_(normalized.weight, 2.0)
normalized = torch.nn.utils.parametrizations.weight_norm(normalized)
table = pd.DataFrame({"a": [1, 2], "b": ["x", "y"]})
number_series = pl.zeros(2**16, pl.Int8, eager=True).alias("n")
text_series = pl.repeat("a", 2**16, eager=True).alias("t")
figure = plt.Figure(figsize=(2, 1)); figure.suptitle("title");
"""

SMALL_DEFINITIONS = """
def make_adder(amount):
    def add(number):
        return number + amount
    return add
class Base:
    def describe(self):
        return "base"
class Model(Base):
    def __init__(self, weight):
        self.__weight = weight
    def describe(self):
        return f"{super().describe()}:{self.__weight}"
"""

SMALL_DEFINITIONS_CELL = """%%checkpoint cell
work()
square, add_two, model = lambda x: x * x, make_adder(2), Model(3)
"""

SAVE_SMALL_DEFINITIONS = """
import nbcheckpoint
nbcheckpoint.save("saved", square=lambda x: x * x, add_two=make_adder(2), model=Model(3))
"""

AUTOSAVED_VALUES = """
import math
cube, add_five, models = lambda x: x ** 3, make_adder(5), [Model(4)]
notes, count = {"model": models[0], "text": "é" * 200}, 3
"""

_DEFINITIONS_ONLY = {
    "analysis.ipynb": [SMALL_DEFINITIONS, SMALL_DEFINITIONS_CELL, SAVE_SMALL_DEFINITIONS]
}

# For each store: the commit that writes it, and the cells of each notebook.
FIXTURES = {
    "format_1_definitions": ("a501259", _DEFINITIONS_ONLY),
    "format_2_definitions": ("3419ef7", _DEFINITIONS_ONLY),
    "format_3": (
        "cc245b8",
        {
            "analysis.ipynb": [
                *(IMPORTS, DEFINITIONS_CELL, SAVE_DEFINITIONS, SAVE_SOURCELESS, SAVE_API),
                *(STEPS, CALLS, SAVE_STEPS, VALUES_CELL, PATCH_INPUTS, PATCHES_CELL),
                *(DEFINITION_PATCH_INPUTS, DEFINITION_PATCHES_CELL, LOOP_INPUTS, LOOP_CELL),
            ],
            "libraries.ipynb": [LIBRARY_INPUTS, LIBRARY_PATCHES_CELL, LIBRARY_VALUES_CELL],
            "instances.ipynb": [IMPORTS, FUNCTIONS, CLASSES, INSTANCES_CELL],
            "autosave.ipynb": [
                *("%checkpoints autosave on", SMALL_DEFINITIONS, SMALL_DEFINITIONS_CELL),
                AUTOSAVED_VALUES,
            ],
        },
    ),
}


def write_project_files(directory):
    """Write the files that the cells import and read."""
    (directory / "local_module.py").write_text(LOCAL_MODULE)
    (directory / "mapped.bin").write_bytes(bytes([5, 6, 7]))
