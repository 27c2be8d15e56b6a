"""Objects that together use every adapter class and every reconstructor."""

import argparse
import array
import asyncio
import collections
import contextlib
import contextvars
import csv
import enum
import functools
import gzip
import io
import itertools
import pathlib
import random
import re
import socket
import sqlite3
import ssl
import tempfile
import threading
import types
import typing
import weakref
import zipfile
from concurrent.futures import Future, ThreadPoolExecutor

import astropy.table
import bs4
import cv2
import duckdb
import h5py
import ipywidgets
import lightgbm
import loguru
import matplotlib.pyplot as plt
import networkx
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pydantic
import requests
import sklearn.utils
import torch
import tqdm
import xarray
from PIL import Image

DEFINITIONS = """
lazy import wave
type Table[Key: int] = dict[Key, str]
MISSING = sentinel("MISSING")
"""


class Slotted:
    __slots__ = ("is_set", "is_unset")


class Doubling(list):
    def append(self, item):
        super().append(item * 2)


class ParseError(Exception):
    def __init__(self, line, column):
        super().__init__(f"{line}:{column}")


class Forgetful:
    def __getstate__(self):
        return None


class Account(pydantic.BaseModel):
    balance: int = 0


def create_gif():
    Image.new("L", (1, 1)).save(file := io.BytesIO(), "GIF")
    return Image.open(file)


def create_samples(directory):
    """Return a list of sample objects, whose files are in `directory`."""
    return [
        *create_definitions(),
        *create_stdlib_values(),
        *create_resources(directory),
        *create_library_values(directory),
    ]


def create_definitions():
    class Color(enum.Enum):
        RED = 1

    class Plugin:
        def __init_subclass__(cls):
            cls.is_plugin = True

    class Settings(Plugin):
        limit = 1

    def get_color():
        return Color.RED

    exec(DEFINITIONS, namespace := {"__name__": "__main__"})
    return [
        *(namespace[name] for name in ("wave", "Table", "MISSING")),
        *namespace["Table"].__type_params__,
        *(Color, Color.RED, Settings, get_color, get_color.__code__, *get_color.__closure__),
        *(functools.lru_cache(get_color), typing.TypeVar("T"), typing.ForwardRef("Table")),
        *(len, re, list[int], typing.NewType("UserId", int)),
    ]


def create_stdlib_values():
    mapping = {"a": 1}
    slotted = Slotted()
    slotted.is_set = True
    forgetful = Forgetful()
    forgetful.count = 1
    closed_buffer = io.StringIO()
    closed_buffer.close()
    return [
        *([1], {1}, mapping, collections.defaultdict(list), slotted, Doubling([1])),
        *(frozenset({1}), frozendict(a=1), types.MappingProxyType(mapping), collections.deque([1])),
        *(bytearray(b"a"), array.array("i", [1]), ParseError(1, 2), random.Random(1)),
        *(iter([1]), iter(mapping), mapping.keys(), itertools.count(), (item for item in [1])),
        *(weakref.proxy(Slotted), argparse.ArgumentParser(prog="sample")),
        *(weakref.ref(Slotted), weakref.WeakValueDictionary(a=Slotted), re.match("a", "a")),
        *(forgetful, closed_buffer, pathlib.Path("a"), functools.partial(len)),
        *(iter(range(2)), collections.namedtuple("Pair", "a").a),
    ]


def create_resources(directory):
    future = Future()
    future.set_result(1)
    with open(directory / "text", "w") as closed_file:
        pass
    with open(directory / "text") as file:
        reader = csv.reader(file)
    with zipfile.ZipFile(directory / "archive.zip", "w") as archive:
        pass
    with h5py.File(directory / "data.h5", "w") as hdf5_file:
        pass
    with ThreadPoolExecutor() as executor:
        pass
    with tempfile.NamedTemporaryFile(dir=directory) as temporary_file:
        pass
    with socket.socket() as closed_socket, gzip.open(directory / "a.gz", "w") as gzip_file:
        pass
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        task = loop.create_task(asyncio.sleep(0))
        loop.run_until_complete(task)
    thread = threading.Thread()
    thread.start()
    thread.join()
    connections = [sqlite3.connect(":memory:"), duckdb.connect()]
    cursor = connections[0].cursor()
    for connection in connections:
        connection.close()
    return [
        *(future, closed_file, archive, hdf5_file, cursor, *connections, requests.Session()),
        *(ipywidgets.Layout(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)),
        *(threading.Lock(), threading.local(), contextvars.ContextVar("name")),
        *(threading.Event(), reader),
        *(executor, loguru.logger, temporary_file, thread),
        *(closed_socket, gzip_file, task, hdf5_file.id),
        *(cv2.VideoCapture(), torch.amp.GradScaler("cpu")),
        iter(tqdm.tqdm([1, 2], file=io.StringIO())),
    ]


def create_library_values(directory):
    np.arange(3).tofile(directory / "array")
    grid = np.zeros((2, 2))
    read_only = np.arange(2)
    read_only.flags.writeable = False
    series = pd.Series([1, 2])
    pl.DataFrame({"a": [1]}).write_parquet(directory / "table.parquet")
    figure = plt.Figure()
    weight = torch.ones(2, requires_grad=True)
    layer = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(1, 1))
    optimizer = torch.optim.SGD([weight])
    optimizer.register_step_post_hook(print)
    dataset = lightgbm.Dataset(
        np.arange(100.0).reshape(50, 2), np.arange(50.0), params={"verbose": -1}
    )
    return [
        *(optimizer, dataset, lightgbm.Booster({"verbose": -1}, dataset), np.arange(4)[::2]),
        *(
            astropy.table.Table({"a": [1]}),
            bs4.BeautifulSoup("<a></a>", "html.parser"),
            xarray.backends.CachingFileManager(open, "a"),
        ),
        *(grid, [grid, grid[0]], read_only, np.ma.masked_array([1], [True]), np.add, grid.dtype),
        *(np.memmap(directory / "array", int, "r"), np.random.RandomState(1), np.random.PCG64(1)),
        *(series, series.index, series._mgr, *series._mgr.blocks, series.to_frame()),
        pd.StringDtype(na_value=np.nan),
        *(pl.int_range(2**16, eager=True), pl.Series(["a"] * 2**16)),
        *(pl.scan_parquet(directory / "table.parquet"), pl.col("a")),
        *(pa.table({"a": [1]}), pyarrow.dataset.dataset(directory / "table.parquet")),
        *(weight, weight * 2, layer, torch.Generator()),
        *(
            figure,
            figure.canvas.callbacks,
            figure.transFigure,
            Image.new("L", (1, 1)),
            create_gif(),
            xarray.Dataset({"a": ("x", [1])}),
        ),
        *(Account(), networkx.Graph([(1, 2)]), sklearn.utils.Bunch(a=1)),
    ]
