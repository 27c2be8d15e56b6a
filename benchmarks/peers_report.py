"""Prints the tables and draws the plot for the results of `peers.py`."""

import math
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

from kernel_timing import format_milliseconds, print_row
from matplotlib.figure import Figure

OWN_TOOL = "nbcheckpoint"
PEERS = ("joblib.Memory", "marimo", "cash-lib")
FLOOR = "floor"
TOOLS = (OWN_TOOL, *PEERS, FLOOR)
PHASES = ("save", "restore")
type Rounds = dict[str, list[dict[str, float]]]  # the metrics of each round, by tool
type Results = dict[str, dict[str, Rounds]]  # by size in MB, and then by workload


def get_samples(rounds: Rounds, tool: str, metric: str) -> list[float]:
    return [metrics[metric] for metrics in rounds.get(tool, []) if metric in metrics]


def compute_medians(rounds: Rounds, tools: tuple[str, ...], phase: str) -> dict[str, float]:
    return {
        tool: median(samples) for tool in tools if (samples := get_samples(rounds, tool, phase))
    }


def select_peers(rounds: Rounds, max_slowdown: float) -> set[str]:
    """Return the peers that save or restore within a factor `max_slowdown` of the best one."""
    phases = [compute_medians(rounds, PEERS, phase) for phase in PHASES]
    return {
        peer
        for medians in phases
        for peer, seconds in medians.items()
        if seconds <= max_slowdown * min(medians.values())
    }


def compute_speedup(rounds: Rounds, tools: tuple[str, ...], phase: str) -> float | None:
    """Return the time of the fastest of `tools` divided by that of nbcheckpoint."""
    medians = compute_medians(rounds, tools, phase)
    own_samples = get_samples(rounds, OWN_TOOL, phase)
    return min(medians.values()) / median(own_samples) if medians and own_samples else None


def write_report(results: Results, plot_path: Path) -> None:
    """Print the Markdown tables of `results`, and plot the smallest size above 1 MB."""
    sizes = sorted(results, key=int)
    cases = [(name, size, results[size][name]) for size in sizes for name in results[size]]
    main_size = next((size for size in sizes if int(size) > 1), sizes[-1])
    for phase in PHASES:
        print(f"\nTo {phase}, in ms:\n")
        _print_header("Workload", "MB", *TOOLS, "Faster than the best peer", "Times the floor")
        for name, size, rounds in cases:
            speedup = compute_speedup(rounds, PEERS, phase)
            floor = compute_speedup(rounds, (FLOOR,), phase)
            print_row(
                name,
                size,
                *(_format_time(rounds, tool, phase) for tool in TOOLS),
                f"{speedup:.1f}x" if speedup else "",
                f"{1 / floor:.1f}" if floor else "",
            )
        speedups = [compute_speedup(rounds, PEERS, phase) for rounds in results[main_size].values()]
        if any(speedups):
            mean = geometric_mean(filter(None, speedups))
            print(f"\nGeometric mean at {main_size} MB: {mean:.1f}x")
    print(f"\nAt {main_size} MB, MB on disk / more memory to save / more memory to restore:\n")
    _print_header("Workload", OWN_TOOL, *PEERS)
    for name, rounds in results[main_size].items():
        print_row(name, *(_format_space(rounds, tool) for tool in (OWN_TOOL, *PEERS)))
    _draw_plot(results[main_size], main_size, plot_path)


def _print_header(*titles: str) -> None:
    print_row(*titles)
    print_row(*["---"] * len(titles))


def _format_time(rounds: Rounds, tool: str, phase: str) -> str:
    samples = get_samples(rounds, tool, phase)
    if len(samples) == 1:
        return f"{1000 * samples[0]:,.0f}"
    return format_milliseconds(samples) if samples else "fails" if tool in rounds else ""


def _format_space(rounds: Rounds, tool: str) -> str:
    columns = (
        get_samples(rounds, tool, name) for name in ("disk", "save memory", "restore memory")
    )
    return " / ".join(f"{max(0, median(values)):,.0f}" if values else "-" for values in columns)


def _draw_plot(workloads: dict[str, Rounds], size: str, path: Path) -> None:
    figure = Figure(figsize=(10, 0.32 * len(workloads) + 1.2), layout="constrained")
    panels: Any = figure.subplots(1, 2, sharey=True)
    for axes, phase in zip(panels, PHASES, strict=True):
        for tool, style in zip(TOOLS, ("oC3", "sC0", "^C2", "DC1", "|k"), strict=True):
            samples = (get_samples(rounds, tool, phase) for rounds in workloads.values())
            medians = [median(times) if times else math.nan for times in samples]
            axes.plot(medians, list(workloads), style, label=tool, ms=14 if tool == FLOOR else 7)
        axes.set(xscale="log", title=f"To {phase} {int(size):,} MB", xlabel="seconds")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.tick_params(axis="x", which="minor", labelbottom=False)
        axes.grid(axis="y", alpha=0.3)
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=5)
    figure.savefig(path, dpi=100)
