"""Each type in `docs/libraries.md` as an input, as an output, and mutated in place."""

import re
from dataclasses import dataclass
from pathlib import Path

import pytest
from kernel_pair import RerunCase, make_cell


@dataclass
class LibraryCase:
    """Source fragments for one type.

    `template` assigns `x`, with `@@` in place of a number. `expression` describes `x` without
    mutating it, and `mutation` mutates it.
    """

    imports: str
    template: str
    expression: str
    mutation: str | None  # None if the type is immutable

    def make_assignment(self, number=1):
        return self.template.replace("@@", str(number))

    def make_setup(self, number=1):
        return f"{self.imports}\n{self.make_assignment(number)}"


NUMPY = "import numpy as np"
PANDAS = "import numpy as np, pandas as pd"
POLARS = "import polars as pl"
ARROW = "import pyarrow as pa"
TORCH = "import torch; from torch import nn"
DATA = "\nX = np.arange(80.0).reshape(40, 2); t = np.arange(40) % 7"
TRAINING = """
torch.manual_seed(@@)
model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))
optimizer = torch.optim.Adam(model.parameters())
x = model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1)
del model, optimizer
"""
STEP = """
def step(x):
    x[0](torch.arange(8.0).view(4, 2)).square().sum().backward()
    x[1].step(); x[2].step()
"""

CASES = {
    "NumPy views": LibraryCase(
        NUMPY,
        "x = [np.full((300, 300), @@.0)]; x += [x[0][1:, ::2], x[0].T]",
        "[a.sum() for a in x], np.shares_memory(x[0], x[1])",
        "x[1] += 1",
    ),
    "NumPy masked": LibraryCase(
        NUMPY,
        "x = np.ma.array([1, 2, 3], mask=np.arange(3) == @@)",
        "x.tolist(), x.filled()",
        "x[0] = np.ma.masked",
    ),
    "NumPy structured": LibraryCase(
        NUMPY,
        "x = np.zeros(40_000, np.dtype([('a', 'u1'), ('b', 'f8', 2)], align=True)); x['a'][7] = @@",
        "x['a'].sum(), x['b'].sum(), x.dtype",
        "x['b'] += 1",
    ),
    "NumPy object": LibraryCase(
        NUMPY,
        "x = np.array([[@@], 'a', None], dtype=object)",
        "x.tolist()",
        "x[0].append(2); x[1] = 3",
    ),
    "pandas DataFrame": LibraryCase(
        PANDAS,
        """
x = pd.DataFrame({'i': [@@, 2], 's': ['a', None], 'c': pd.Categorical(['u', 'v']), 'o': [[1], {}],
    'n': pd.array([1, None]), 't': pd.to_datetime(['2020', '2021'], utc=True),
    'p': pd.period_range('2020', periods=2), 'v': pd.interval_range(0, 2)},
    index=pd.MultiIndex.from_tuples([(1, 'a'), (2, 'b')]))
x.attrs['unit'] = 'm'
""",
        "x.to_dict(), x.dtypes.to_dict(), x.attrs, list(x.index.names)",
        "x.iloc[0, 0] = 9; x['new'] = 1; x.pop('n'); x.o.iloc[0].append(2); x.index.names = ['k', 'l']",
    ),
    "pandas Series": LibraryCase(
        PANDAS,
        "x = pd.Series(np.full(50_000, @@.0), name='a')",
        "x.sum(), x.name",
        "x.iloc[3] = 0; x.name = 'b'",
    ),
    "polars DataFrame": LibraryCase(
        POLARS,
        "x = pl.DataFrame({'a': [@@, None], 's': ['a long enough string', 'b'], 'l': [[1], []]})"
        ".with_columns(c=pl.col('s').cast(pl.Categorical))",
        "x.to_dicts(), x.schema",
        "x[0, 'a'] = 9; x.insert_column(0, pl.Series('n', [1, 2]))",
    ),
    "polars Series": LibraryCase(POLARS, "x = pl.Series('a', [@@, 5])", "x.to_list()", "x[1] = 0"),
    "pyarrow": LibraryCase(
        ARROW,
        "x = pa.table({'a': [0, @@] * 50_000, 's': ['a', None] * 50_000}).slice(1)",
        "x.slice(0, 3).to_pydict(), len(x)",
        None,
    ),
    "SciPy sparse": LibraryCase(
        NUMPY + "; from scipy import sparse",
        "x = [make(np.eye(3) * @@) for make in (sparse.csr_array, sparse.coo_matrix, sparse.lil_array, sparse.dok_array)]",
        "[(type(a), a.toarray().tolist()) for a in x], x[0].max()",
        "x[0].data += 1; x[1] *= 2; x[2][0, 1] = 4; x[3][0, 2] = 5",
    ),
    "xarray": LibraryCase(
        NUMPY + "; import xarray as xr",
        "x = xr.Dataset({'v': ('t', np.arange(3.0) * @@)}, {'t': [1, 2, 3]}, {'unit': 'm'})",
        "x.to_dict(), float(x.sel(t=2).v)",
        "x['v'][0] = 7; x['w'] = x.v + 1; x.attrs['unit'] = 's'",
    ),
    "scikit-learn": LibraryCase(
        NUMPY + "; from sklearn import ensemble, pipeline, preprocessing" + DATA,
        "x = pipeline.make_pipeline(preprocessing.StandardScaler(), ensemble.RandomForestRegressor(3, random_state=@@)).fit(X, t)",
        "x.predict(X).tolist()",
        "x.fit(X, -t)",
    ),
    "LightGBM": LibraryCase(
        NUMPY + "; import lightgbm" + DATA,
        "x = lightgbm.LGBMRegressor(n_estimators=2, min_child_samples=2, verbose=-1, n_jobs=1).fit(X, t * @@)",
        "x.predict(X).tolist()",
        "x.fit(X, -t)",
    ),
    "torch module, optimizer and scheduler": LibraryCase(
        TORCH + STEP,
        TRAINING,
        "x[0].state_dict(), x[1].state_dict(), x[2].state_dict(), [p.grad for p in x[0].parameters()], "
        "x[1].param_groups[0]['params'][0] is x[0][0].weight, x[2].optimizer is x[1]",
        "step(x); step(x); x[0].eval()",
    ),
    "torch bfloat16": LibraryCase(
        TORCH, "x = torch.full((200_000,), @@.5, dtype=torch.bfloat16)", "x, x.device", "x.mul_(2)"
    ),
    "torch shared storage": LibraryCase(
        TORCH,
        "x = [torch.full((4, 4), @@.0)]; x += [x[0][1:].T, x[0].numpy()]",
        "x, x[0].data_ptr() + 16 == x[1].data_ptr()",
        "x[1].add_(1)",
    ),
    "torch module, converted": LibraryCase(
        TORCH,
        "torch.manual_seed(@@); x = nn.Linear(2, 2)",
        "x.state_dict(), x.weight.requires_grad",
        "x.double().requires_grad_(False)",
    ),
    "torch devices and layouts": LibraryCase(
        TORCH,
        "x = [torch.empty(@@, device='meta'), torch.eye(2).to_sparse(), torch.ones(0)]",
        "x",
        "x.append(x[0].new_empty(2))",
    ),
    "transformers model": LibraryCase(
        TORCH + "; import transformers",
        "torch.manual_seed(@@); x = transformers.BertModel(transformers.BertConfig(vocab_size=9, hidden_size=4, "
        "num_hidden_layers=1, num_attention_heads=1, intermediate_size=4)).eval()",
        "x(torch.tensor([[1, 2]])).pooler_output.tolist(), x.config.vocab_size",
        "x.resize_token_embeddings(12, mean_resizing=False); x.pooler.dense.bias.data += 1",
    ),
    "transformers tokenizer": LibraryCase(
        "import tokenizers, transformers",
        "x = tokenizers.Tokenizer(tokenizers.models.WordLevel({'?': 0, 'cat': @@}, '?'))\n"
        "x = transformers.PreTrainedTokenizerFast(tokenizer_object=x, pad_token='?')",
        "x(['cat', 'dog'], padding=True, truncation=True, max_length=4).input_ids",
        "x.add_tokens(['dog'])",
    ),
    "Pillow": LibraryCase(
        "from PIL import Image, ImageDraw",
        "x = Image.new('RGB', (400, 400), (@@, 0, 0))",
        "x.getcolors(), x.size",
        "ImageDraw.Draw(x).line((0, 0, 9, 9)); x.thumbnail((100, 100))",
    ),
    "matplotlib": LibraryCase(
        "from matplotlib.figure import Figure",
        "x = Figure(); x.subplots().plot([0, @@])",
        "[line.get_xydata().tolist() for line in x.axes[0].lines], x.axes[0].get_title(), x.axes[0].figure is x",
        "x.axes[0].plot([3, 4]); x.axes[0].set_title('more')",
    ),
    "networkx": LibraryCase(
        "import networkx as nx",
        "x = nx.path_graph(2 + @@, nx.DiGraph)",
        "list(x.nodes(data=True)), list(x.edges), dict(x.degree)",
        "x.add_edge(0, 'new'); x.remove_node(1); x.nodes[0]['seen'] = True",
    ),
    "dataclasses": LibraryCase(
        "from dataclasses import dataclass, field\n@dataclass\nclass Run:\n    n: int\n    log: list = field(default_factory=list)",
        "x = Run(@@)",
        "x, type(x) is Run",
        "x.log.append(1); x.n = 7",
    ),
    "pydantic": LibraryCase(
        "import pydantic\nclass Run(pydantic.BaseModel):\n    n: int = pydantic.Field(gt=0)\n    log: list[int] = []",
        "x = Run(n=@@)",
        "x, type(x) is Run, sorted(x.model_fields_set)",
        "x.log = [1]; x.n = 7",
    ),
    "enums": LibraryCase(
        "import enum\nclass Mode(enum.Flag):\n    A = 1\n    B = 2",
        "x = Mode(@@)",
        "x, x is Mode.A, x | Mode.A | Mode.B",
        None,
    ),
}
MUTABLE_CASES = {name: case for name, case in CASES.items() if case.mutation}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_value_as_an_input(kernels, case):
    body = f"y = repr(({case.expression}))"
    kernels.assert_hits(RerunCase(case.make_setup(), body, "y"))
    kernels.assert_misses(
        RerunCase(case.make_setup(1), body, "y", case.make_setup(2), reason="`x`")
    )


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_value_as_an_output(kernels, case):
    body = f"{case.make_assignment()}\nholder = [x]"
    kernels.assert_hits(RerunCase(case.imports, body, f"({case.expression}, holder[0] is x)"))


@pytest.mark.parametrize("case", MUTABLE_CASES.values(), ids=MUTABLE_CASES)
def test_value_mutated_in_place(kernels, case):
    setup = f"{case.make_setup()}\nholder = [x]"
    kernels.assert_hits(
        RerunCase(setup, f"{case.mutation}\nNone", f"({case.expression}, holder[0] is x)")
    )
    # A value that a hit mutated must behave like the original under further mutation.
    if (
        "pop" not in case.mutation
        and "remove" not in case.mutation
        and "insert" not in case.mutation
    ):
        for kernel in (kernels.first, kernels.second):
            kernel.run(
                f"{case.make_setup()}\n{case.mutation}" if kernel is kernels.first else "pass"
            )
            kernel.run(case.mutation)
        assert kernels.first.evaluate_repr(f"({case.expression})") == kernels.second.evaluate_repr(
            f"({case.expression})"
        )


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_later_cells_hit_on_restored_values(kernels, case, request):
    bodies = [
        case.make_assignment(),
        f"y = repr(({case.expression}))",
        f"{case.mutation}\nNone",
        f"y = repr(({case.expression}))",
    ]
    cells = [make_cell(body, f"{request.node.name} {n}") for n, body in enumerate(bodies)]
    for kernel, expected_work in ((kernels.first, ["ran"]), (kernels.second, [])):
        kernels.reset(kernel, kernels.directory)
        kernel.run(case.imports)
        for cell in cells:
            result = kernel.run(cell)
            assert result.work == expected_work, result.text
    assert kernels.first.evaluate("y") == kernels.second.evaluate("y")


def test_restored_copy_on_write_frames_are_independent(kernels):
    setup = (
        PANDAS + "\nsource = pd.DataFrame({'a': np.zeros(100_000), 'n': pd.array([0] * 100_000)})"
    )
    body = "one = source[['a', 'n']]; two = one.copy(deep=False); column = two['a']"
    expression = (
        "(one.iloc.__setitem__(0, 5), [data.iloc[0].sum() for data in (source, one, two, column)])"
    )
    kernels.assert_hits(RerunCase(setup, body, expression))


def test_backward_from_a_restored_loss_raises(kernels):
    setup = TORCH + "; w = torch.ones(1, requires_grad=True)"
    kernels.assert_hits(
        RerunCase(setup, "loss = (w * 2).sum()", "(loss.item(), loss.requires_grad, loss.is_leaf)")
    )
    assert "without its autograd graph" in kernels.second.try_run("loss.backward()").error
    result = kernels.second.run(make_cell("loss = (w * 2).sum()", kernels.last_directory.name))
    assert "later code calls `backward`" in result.text
    kernels.second.run("loss.backward(); assert w.grad.item() == 2")


def test_cell_runs_again_after_later_code_needed_its_graph(kernels):
    setup = TORCH + "; w = torch.ones(1, requires_grad=True)"
    case = RerunCase(
        setup, "loss = (w * w).sum()", "(loss.backward(), w.grad)", reason="calls `backward`"
    )
    kernels.assert_misses(case, same_value=True)


def test_cell_hits_if_backward_reaches_only_its_parameters(kernels):
    setup = TORCH + "; w = torch.ones(1, requires_grad=True)"
    body = "loss = (w * w).sum(); loss.backward(); outputs = w * 2"
    kernels.assert_hits(RerunCase(setup, body, "((w * 3).sum().backward(), w.grad)"))


def test_docs_list_the_tested_types():
    page = (Path(__file__).parents[3] / "docs" / "libraries.md").read_text()
    table = page.split("| --- | --- |\n")[1].partition("\n\n")[0]
    rows = re.findall(r"^\| (.+?) \| (Immutable)?", table, re.MULTILINE)
    assert dict(rows) == {name: "" if name in MUTABLE_CASES else "Immutable" for name in CASES}
