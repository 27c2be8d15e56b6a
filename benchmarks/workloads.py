"""The values that `peers.py` saves. Each factory takes the size in memory, in bytes."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

rng = np.random.default_rng(0)


def _make_words(count: int) -> Any:
    vocabulary = np.array(["".join(rng.choice([*"etaoinshrdlu"], 3 + n % 7)) for n in range(5000)])
    return vocabulary[rng.zipf(1.3, count) % len(vocabulary)]


def make_random_array(size: int) -> Any:
    return rng.random(size // 4, dtype="f4")


def make_compressible_array(size: int) -> Any:
    """A segmentation mask: long runs of a few labels."""
    return np.repeat(rng.integers(0, 8, size // 4000, dtype="i4"), 1000)


def _make_columns(row_count: int) -> dict[str, Any]:
    timestamps = np.datetime64("2020", "ms") + np.arange(row_count)
    return {
        "x": rng.random(row_count),
        "n": rng.integers(0, 999, row_count),
        "when": timestamps,
        "word": _make_words(row_count),
    }


def make_pandas_frame(size: int) -> Any:
    import pandas as pd

    return pd.DataFrame(_make_columns(size // 38))


def make_polars_frame(size: int) -> Any:
    import polars as pl

    return pl.DataFrame(_make_columns(size // 40))


def make_records(size: int) -> Any:
    return [{"id": n, "label": f"class {n % 90}", "score": n / 7} for n in range(size // 310)]


def make_nested_json(size: int) -> Any:
    """Responses of a chat API, parsed one by one."""
    words = _make_words(20_000).tolist()
    sentences = [" ".join(words[start : start + 20]) for start in range(19_000)]
    documents = (
        {
            "id": f"response-{n}",
            "created": 1_700_000_000 + n,
            "choices": [
                {
                    "index": index,
                    "message": {"role": "assistant", "content": sentences[start]},
                    "labels": words[start : start + 3],
                    "score": start / 7,
                }
                for index, start in enumerate(rng.integers(0, 19_000, 1 + n % 3).tolist())
            ],
            "usage": {"input": n % 900, "output": n % 70, "details": {"cached": None}},
        }
        for n in range(size // 3300)
    )
    return [json.loads(json.dumps(document)) for document in documents]


def make_text(size: int) -> Any:
    """Documents of about 2 kB."""
    words = _make_words(200_000).tolist()
    starts = rng.integers(0, len(words) - 300, size // 2100).tolist()
    return [" ".join(words[start : start + 290]) for start in starts]


def make_torch_model(size: int) -> Any:
    from torch import nn

    width = 128 if size < 10**7 else 1024
    layers = max(1, round(size / (4 * width * width)))
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(width, width), nn.ReLU()) for _ in range(layers))
    )


def make_forest(size: int) -> Any:
    from sklearn.ensemble import ExtraTreesRegressor

    row_count = min(size // 14_400, 70_000)  # A full tree takes 144 bytes for each row.
    model = ExtraTreesRegressor(100, max_features=1, n_jobs=-1, random_state=0)
    return model.fit(rng.random((row_count, 4)), rng.random(row_count))


def make_small_arrays(size: int) -> Any:
    """Embeddings of 3 kB, by name."""
    return {f"document {n}": rng.random(768, dtype="f4") for n in range(size // 3200)}


@dataclass(slots=True)
class Box:
    x: float
    y: float
    label: str


def make_dataclasses(size: int) -> Any:
    return [Box(n / 3, n / 7, f"class {n % 90}") for n in range(size // 170)]


def make_token_lists(size: int) -> Any:
    return rng.integers(300, 50_000, (size // 7200, 200)).tolist()


def make_object_frame(size: int) -> Any:
    """Its strings are Python objects, as in pandas 2."""
    import pandas as pd

    return pd.DataFrame(_make_columns(size // 90)).astype({"word": object})


def make_sparse_matrix(size: int) -> Any:
    from scipy import sparse

    return sparse.random_array((size // 1200, 10_000), density=0.01, format="csr", rng=rng)


def make_video_frames(size: int) -> Any:
    return [rng.integers(0, 255, (224, 224, 3), dtype="u1") for _ in range(size // 150_528)]


def make_images(size: int) -> Any:
    from PIL import Image

    return list(map(Image.fromarray, make_video_frames(size * 3 // 4)))  # Pillow pads each pixel.


def make_graph(size: int) -> Any:
    import networkx as nx

    return nx.gnm_random_graph(size // 1500, size // 300, seed=0)


def _index_by_name(*factories: Callable[[int], Any]) -> dict[str, Callable[[int], Any]]:
    return {
        factory.__name__.removeprefix("make_").replace("_", " "): factory for factory in factories
    }


WORKLOADS = _index_by_name(
    make_random_array,
    make_compressible_array,
    make_small_arrays,
    make_video_frames,
    make_sparse_matrix,
    make_pandas_frame,
    make_object_frame,
    make_polars_frame,
    make_records,
    make_nested_json,
    make_dataclasses,
    make_token_lists,
    make_text,
    make_graph,
    make_images,
    make_forest,
    make_torch_model,
)
# These are also measured at ten times the size.
GROWTH_WORKLOADS = ("random array", "pandas frame", "nested json")
