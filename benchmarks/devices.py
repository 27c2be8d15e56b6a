"""Times the fingerprint of a model on an accelerator, which is all that a hit does with it."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch

from nbcheckpoint.serialization.object_graph import ObjectGraph
from nbcheckpoint.serialization.secrets import SecretRegistry

LAYER_COUNT = 24


def measure_milliseconds(function: Callable[[], object]) -> float:
    samples = []
    for _ in range(5):
        start = time.perf_counter()
        function()
        samples.append(1000 * (time.perf_counter() - start))
    return median(samples)


def copy_to_host(model: Any) -> None:
    for parameter in model.parameters():
        parameter.detach().cpu()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--widths", type=int, nargs="+", default=[256, 1024, 4096])
    arguments = parser.parse_args()
    print("| Model, MB | Fingerprint | Only copying it to the host |\n| --- | --- | --- |")
    for width in arguments.widths:
        layer = torch.nn.TransformerEncoderLayer(
            width, 8, 4 * width, device=arguments.device, dtype=torch.bfloat16
        )
        model = torch.nn.TransformerEncoder(layer, LAYER_COUNT, enable_nested_tensor=False)
        megabytes = sum(parameter.nbytes for parameter in model.parameters()) / 1e6
        fingerprint_time = measure_milliseconds(partial(ObjectGraph, model, SecretRegistry({})))
        copy_time = measure_milliseconds(partial(copy_to_host, model))
        print(f"| {megabytes:,.0f} | {fingerprint_time:,.0f} | {copy_time:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
