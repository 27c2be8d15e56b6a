"""Objects whose own pickle is incomplete or missing behave after a hit as after a run."""

import pytest
from kernel_pair import RerunCase

ADAPTER_SETUP = """
    import ctypes, nbcheckpoint
    class Native:
        def __init__(self, number): self.pointer = ctypes.pointer(ctypes.c_int(number))
    nbcheckpoint.register_adapter(Native, save=lambda obj: obj.pointer[0], restore=Native)
    source = Native(1)
"""
HIT_CASES = {
    "class keyword": RerunCase(
        "class Plugin:\n    labels = []\n"
        "    def __init_subclass__(cls, *, label): cls.label = label; cls.labels.append(label)",
        "class Resize(Plugin, label='resize'): pass\nplugin = Resize()",
        "(plugin.label, Plugin.labels, type('Crop', (Resize,), {}, label='crop').labels)",
    ),
    "metaclass keyword": RerunCase(
        "import abc\nclass Meta(abc.ABCMeta):\n    def __new__(meta, name, bases, body, *, unit):\n"
        "        return super().__new__(meta, name, bases, body | {'unit': unit})",
        "class Length(metaclass=Meta, unit='m'): pass",
        "(Length.unit, type(Length) is Meta, isinstance(Length(), Length))",
    ),
    "element of a parsed document": RerunCase(
        "from bs4 import BeautifulSoup",
        "soup = BeautifulSoup('<p><a>x</a></p>' * 2000, 'html.parser'); links = soup.find_all('a')",
        "(links[0].decompose(), len(soup.get_text()))",
    ),
    "element of a parsed input": RerunCase(
        "from bs4 import BeautifulSoup\nsoup = BeautifulSoup('<a>x</a><a>y</a>', 'html.parser')",
        "links = soup.find_all('a'); links[1].string = 'z'",
        "(links[0].decompose(), str(soup))",
    ),
    "columns that unpickling would copy": RerunCase(
        "from astropy.table import MaskedColumn, Table\n"
        "table = Table({'a': [1, 2]}); a = table['a']",
        "table['b'] = MaskedColumn([3, 4], mask=[0, 1], unit='m'); head = table[:1]",
        "(a.fill(7), head['b'].fill(8), str(table), str(head), table['a'] is a)",
    ),
    "attribute of a masked array's subclass": RerunCase(
        "import numpy as np\nclass Readings(np.ma.MaskedArray): pass",
        "readings = Readings([1, 2], mask=[0, 1]); readings.unit = 'm'",
        "(readings.unit, readings.tolist())",
    ),
    "state that all instances share": RerunCase(
        "import sys, types\nlibrary = sys.modules['library'] = types.ModuleType('library')\n"
        "exec('class State:\\n shared = {}\\n def __init__(self): self.__dict__ = self.shared',"
        " vars(library))",
        "state = library.State(); state.device = 'cpu'",
        "(state.device, vars(library.State()), vars(state) is library.State.shared)",
    ),
    "registered adapter": RerunCase(
        ADAPTER_SETUP,
        "result = Native(source.pointer[0] + 1); alias = [result]",
        "(result.pointer[0], type(result) is Native, alias[0] is result)",
    ),
}


@pytest.mark.parametrize("name", HIT_CASES)
def test_hit_equals_a_run(kernels, name):
    kernels.assert_hits(HIT_CASES[name])


def test_other_value_of_a_registered_type_causes_a_miss(kernels):
    new_setup = ADAPTER_SETUP.replace("Native(1)", "Native(2)")
    kernels.assert_misses(RerunCase(ADAPTER_SETUP, "y = source.pointer[0]", "y", new_setup))


def test_lightgbm_objects_can_continue_training(kernels):
    setup = """
        import lightgbm, numpy as np
        features = np.random.default_rng(0).normal(size=(200, 2))
        options = dict(verbose=-1, num_threads=1, bagging_fraction=0.5, bagging_freq=1)
        dataset = lightgbm.Dataset(features, features[:, 0])
    """
    body = "booster = lightgbm.Booster(options, dataset); booster.update(); booster.update()"
    expression = "(dataset.num_data(), booster.update(), booster.predict(features[:2]).tolist())"
    kernels.assert_hits(RerunCase(setup, body, expression))
