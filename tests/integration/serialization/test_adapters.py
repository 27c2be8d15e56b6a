"""Adapters for values whose pickle omits part of their state, or includes transient state."""

import pytest
from kernel_pair import RerunCase, make_cell

TORCH = "import torch; from torch import nn; torch.manual_seed(0)\n"
PLANET = """
import enum
class Planet(enum.Enum):
    EARTH = 1
    def __init__(self, _): self.moons = []
"""
SUBCLASSES = """
from collections import *
class Doubled(list):
    def append(self, x): super().append(x * 2)
class Recent(OrderedDict):
    def __init__(self, max_size): self.max_size, self.writes = max_size, 0
    def __setitem__(self, k, v): self.writes += 1; super().__setitem__(k, v + 1)
class Index(defaultdict):
    def __init__(self, name): super().__init__(list); self.name = name
class Window(deque):
    def __init__(self, n): super().__init__(maxlen=n)
class Vocabulary(Counter): pass
class Options(dict):
    def __init__(self): self.__dict__ = self
class Celsius(float):
    def __new__(cls, kelvin): return super().__new__(cls, kelvin - 273)
def make(): return Doubled(), Recent(2), Index('a'), Window(1), Vocabulary('aab'), Options()
def use(x): x[0].append(1); x[1][0] = 1; x[2][0].append(1); x[3].append(1); x[4].unknown = x[5].a = 1
old = make()
"""
WRITE_TIFF = """
from PIL import Image, ImageDraw
Image.new('L', (2, 2)).save('a.tif', save_all=True, append_images=[Image.new('L', (2, 2), 9)])
"""

HIT_CASES = {
    "attributes of an enum's members": RerunCase(
        PLANET, "Planet.EARTH.moons.append(1); Planet.EARTH.mass = 6", "(Planet.EARTH.moons, Planet.EARTH.mass)"
    ),
    "subclasses of built-in types": RerunCase(
        SUBCLASSES,
        "new = make(); use(old); use(new); warm = Celsius(300)",
        "(warm, [(repr(x), vars(x[1]), x[2].name, x[4].unknown, vars(x[5]) is x[5], use(x), x) for x in (old, new)])",
    ),
    "views of a dict": RerunCase(
        "import collections; d = {'a': 1}",
        "o = collections.OrderedDict(d); views = d.keys(), o.items(), {'b': (n for n in ())}.keys()",
        "(d.update(c=2), o.clear(), views)",
    ),
    "tensors reshaped and mutated in place": RerunCase(
        TORCH + "a = torch.arange(4.0); m = torch.arange(4.0).view(2, 2); views = a[:2], m[0]",
        "a.unsqueeze_(0).div_(2); m.t_().add_(1); None",
        "(a, m, views)",
    ),
    "weights that are trained, and then swapped for their average": RerunCase(
        TORCH + "w, average = torch.zeros(2), torch.ones(2)",
        "w += 5; backup = w.data; w.data = average",
        "(w.tolist(), backup, average.add_(1), w)",
    ),
    "classes with attribute hooks": RerunCase(
        "class Wrapper:\n    def __init__(self, inner): self.inner = inner\n"
        "    def __getattr__(self, name): return getattr(self.inner, name)\n"
        "class Doubling:\n    __slots__ = 'a', 'b'\n"
        "    def __setattr__(self, name, value): super().__setattr__(name, value * 2)",
        "w = Wrapper([]); w.append(w); d = Doubling(); d.a = 1",
        "(w.inner[0] is w, d.a, hasattr(d, 'b'))",
    ),
    "causes of exceptions": RerunCase(
        "def caught(cause):\n    try: raise OSError(2, 'gone', 'a.txt') from cause\n    except OSError as e: return e",
        "errors = [caught(KeyError('k')), caught(ValueError(n for n in ()))]",
        "(errors, errors[0].__cause__, errors[0].filename)",
    ),
    "lazy and parametrized modules": RerunCase(
        TORCH + "torch.utils.hooks.RemovableHandle.next_id = 0; norm = nn.utils.parametrizations.weight_norm\n"
        "x = torch.ones(2); ms = [nn.LazyLinear(2), norm(nn.Linear(2, 2)), nn.Linear(2, 2)]",
        "ms[0](x); ms[1].eval().bias.data += 1; norm(ms[2]); ms.append(norm(nn.Linear(2, 2)))",
        "[(m, m.training, m(x).tolist()) for m in ms]",
    ),
    "images after drawing and seeking": RerunCase(
        "from PIL import Image, ImageDraw\n"
        "pages = Image.open('a.tif'); canvas = Image.new('L', (2, 2)); pen = ImageDraw.Draw(canvas)",
        "pages.seek(1); canvas.putpixel((0, 0), 1)",
        "(pen.point((1, 1), 2), canvas.tobytes(), pages.tobytes(), pages.seek(0), pages.tobytes())",
        file_setup=WRITE_TIFF,
    ),
}  # fmt: skip
MISS_CASES = {
    "attribute of an enum's member": RerunCase(
        PLANET, "y = len(Planet.EARTH.moons)", "y", PLANET + "Planet.EARTH.moons.append(1)"
    ),
    "attribute of a subclass of Counter": RerunCase(
        SUBCLASSES + "old[4].unknown = 1",
        "y = old[4].unknown",
        "y",
        SUBCLASSES + "old[4].unknown = 2",
    ),
}


@pytest.mark.parametrize("case", HIT_CASES.values(), ids=HIT_CASES)
def test_cell_is_restored(kernels, case):
    kernels.assert_hits(case)


@pytest.mark.parametrize("case", MISS_CASES.values(), ids=MISS_CASES)
def test_changed_input_causes_a_miss(kernels, case):
    kernels.assert_misses(case)


def test_later_cell_hits_on_restored_classes(kernels):
    bodies = [
        "class Child(Base): pass\nclass Point(typing.NamedTuple):\n    x: int\n"
        "Pair = collections.namedtuple('Pair', 'a b'); instances = Child(), Point(1), Pair(1, 2)",
        "y = len(instances), hasattr(instances[2], '__dict__')",
    ]
    for kernel, expected_work in ((kernels.first, ["ran"]), (kernels.second, [])):
        kernels.reset(kernel, kernels.directory)
        kernel.run("import collections, typing\nclass Base: pass")
        for number, body in enumerate(bodies):
            assert kernel.run(make_cell(body, f"classes {number}")).work == expected_work
