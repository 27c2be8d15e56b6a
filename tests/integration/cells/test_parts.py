"""A cell is keyed by the keys, columns and attributes that it reads."""

import pytest
from kernel_pair import RerunCase

CONFIG = "config = {'rate': 2, 'layers': [[1]], 'title': 'a'}\n"
OTHER_CONFIG = "config = {'first': [[0]], 'layers': [[1]], 'rate': 2, 'title': 'b'}\n"
FRAME = "import pandas as pd\ndf = pd.DataFrame({'a': [1, 2], 'b': [3, 4]})\n"
ARGUMENTS = "import argparse\nargs = argparse.Namespace(lr=0.5, name='a')\n"
FUNCTION = "def scale(number): return number * config.get('rate', 1)\n"
CLOSURE = "scale = (lambda settings: lambda number: number * settings['rate'])(config)\n"
MODULE = "Path('settings.py').write_text({!r})"

HITS = {
    "key": RerunCase(CONFIG, "x = config['rate']", "x", OTHER_CONFIG),
    "function": RerunCase(CONFIG + FUNCTION, "x = scale(3)", "x", OTHER_CONFIG + FUNCTION),
    "closure": RerunCase(CONFIG + CLOSURE, "x = scale(3)", "x", OTHER_CONFIG + CLOSURE),
    "alias": RerunCase(CONFIG, "x = config['layers'][0]", "x is config['layers'][0]", OTHER_CONFIG),
    "column": RerunCase(FRAME, "x = df['a'].sum()", "x", FRAME + "df['b'] = 'text'"),
    "attribute": RerunCase(ARGUMENTS, "x = args.lr", "x", ARGUMENTS + "args.name = 'b'"),
    "module": RerunCase(
        "import settings",
        "x = settings.config['rate']",
        "x",
        file_setup=MODULE.format(CONFIG),
        new_file_setup=MODULE.format(OTHER_CONFIG),
    ),
    "lazy_import": RerunCase(
        "lazy from settings import config",
        "x = config['rate']",
        "x",
        file_setup=MODULE.format(CONFIG),
        new_file_setup=MODULE.format(OTHER_CONFIG),
    ),
}
MISSES = {
    "key": RerunCase(
        CONFIG,
        "x = config['rate']",
        "x",
        CONFIG + "config['rate'] = 3",
        reason='`config["rate"]` changed',
    ),
    "missing_key": RerunCase(CONFIG, "x = config.get('first')", "x", OTHER_CONFIG),
    "other_type": RerunCase(
        CONFIG,
        "x = config.get('absent')",
        "x",
        "class Config(dict):\n    def get(self, key): return key\nconfig = Config()",
    ),
    "index": RerunCase(FRAME, "x = df['a'].idxmax()", "x", FRAME + "df.index = [7, 8]"),
    "mutation": RerunCase(CONFIG, "config['layers'].append(1)", "config", OTHER_CONFIG),
    "query": RerunCase(
        FRAME + CONFIG + "config['limit'] = 0",
        "x = config['rate'], len(df.query('a > @config[\"limit\"]'))",
        "x",
        FRAME + CONFIG + "config['limit'] = 1",
    ),
    "container_alias": RerunCase(
        CONFIG + "other = dict(config, layers=None)",
        "other['rate'] = 9\nx = config['rate']",
        "x",
        CONFIG + "config['layers'] = None\nother = config",
    ),
}


@pytest.mark.parametrize("case", HITS.values(), ids=HITS)
def test_other_part_does_not_invalidate(kernels, case):
    kernels.assert_hits(case)


@pytest.mark.parametrize("case", MISSES.values(), ids=MISSES)
def test_cell_runs_if_its_result_could_differ(kernels, case):
    kernels.assert_misses(case)
