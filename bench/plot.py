#!/usr/bin/env python3
"""Draws docs/speed.svg, the README's plot, from the tables in docs/performance.md. It needs matplotlib."""

import argparse
import re
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

from matplotlib import rc_context
from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parent.parent / "docs"

Row = dict[str, str]


@dataclass
class Comparison:
    work: str
    peer: str
    speedups: list[float]


def table(page: str, after: str) -> list[Row]:
    """The first table that starts at or after that text."""
    found = re.search(r"(^\|.*\n)+", page[page.index(after) :], re.MULTILINE)
    assert found, f"no table follows {after!r}"
    lines = [[cell.strip() for cell in line.split("|")[1:-1]] for line in found[0].splitlines()]
    return [dict(zip(lines[0], cells, strict=True)) for cells in lines[2:]]


def numbers(cell: str) -> list[float]:
    return [float(number) for number in re.findall(r"[\d.]+", cell)]


def speedups(rows: list[Row], ours: list[str], peers: list[str]) -> list[float]:
    """The best peer's time over each of ours. A cell may have several times, or none."""
    return [
        min(peer_times) / time
        for row in rows
        for column in ours
        for time, *peer_times in zip(*(numbers(row[name]) for name in [column, *peers]))
    ]


def on_gpu(page: str) -> list[Comparison]:
    steps, blocks = table(page, "## Training"), table(page, "## Transformer blocks")
    broadcasts, exchanges = table(page, "### On the GPU"), table(page, "## Exchanges")
    pytorch = ["PyTorch eager", "torch.compile"]
    return [
        Comparison(
            "Whole training steps",
            "torch.compile with a CUDA graph",
            speedups(steps, ["gpurdma"], ["PyTorch"]),
        ),
        Comparison(
            "Transformer layers and AdamW",
            "the best of PyTorch and torch.compile",
            speedups(blocks, ["gpurdma"], pytorch),
        ),
        Comparison(
            "Broadcast expressions with gradients",
            "the best of PyTorch, torch.compile and JAX",
            speedups(broadcasts, ["gpurdma"], [*pytorch, "JAX jit"]),
        ),
        Comparison(
            "Copies between host and GPU",
            "plain CUDA calls",
            [speedup for row in exchanges for speedup in numbers(row["Speed over plain"])],
        ),
    ]


def on_cpu(page: str) -> list[Comparison]:
    """NIXL and Open MPI were given malloc memory, so only our times for that count against them."""
    local, tcp = table(page, "| One host |"), table(page, "| TCP on loopback |")
    # Each cell has our time for a tensor, ours for malloc memory, and Open MPI's.
    collectives = [numbers(cell) for row in table(page, "## Groups") for size, cell in row.items() if size]
    # This table has a row for each contender, and a column for each size.
    contenders = table(page, "With `--tcp`")
    sizes = [{row[""]: row[size] for row in contenders} for size in contenders[0] if size]
    layers = [row for row in table(page, "runs smaller blocks") if "loop" not in row["Block"]]
    return [
        Comparison(
            "Transformer layers and AdamW",
            "the best of PyTorch and torch.compile",
            speedups(layers, ["gpurdma"], ["PyTorch eager", "torch.compile"]),
        ),
        Comparison(
            "Broadcast expressions with gradients",
            "the best of PyTorch, torch.compile and JAX",
            speedups(
                table(page, "### On the CPU"), ["gpurdma"], ["PyTorch eager", "torch.compile", "JAX jit"]
            ),
        ),
        Comparison("Transfers within a host", "NIXL", speedups(local, ["`malloc` memory"], ["NIXL"])),
        Comparison("Transfers over TCP", "NIXL", speedups(tcp, ["`malloc` memory"], ["NIXL"])),
        Comparison(
            "Queue pairs within a host",
            "UCX",
            speedups(table(page, "## Queue pairs on shm"), ["Library memory", "malloc memory"], ["UCX"]),
        ),
        Comparison(
            "Collectives and messages within a host",
            "Open MPI",
            [mpi / ours for _, ours, mpi in collectives],
        ),
        Comparison(
            "All-reduce over TCP, with BBR",
            "the best of Open MPI and Gloo",
            speedups(sizes, ["malloc memory"], ["Open MPI", "Gloo"]),
        ),
    ]


def draw(panels: dict[str, list[Comparison]]) -> Figure:
    figure = Figure(figsize=(9, 6.7), layout="constrained")
    heights = [len(comparisons) for comparisons in panels.values()]
    all_axes = figure.subplots(len(panels), sharex=True, height_ratios=heights)
    for axes, (title, comparisons) in zip(all_axes, panels.items(), strict=True):
        for place, comparison in enumerate(comparisons):
            each, mean = comparison.speedups, geometric_mean(comparison.speedups)
            colours = ["tab:blue" if speedup >= 1 else "tab:orange" for speedup in each]
            axes.scatter(each, [place] * len(each), c=colours, alpha=0.6, linewidths=0)
            axes.plot(mean, place, "k|", markersize=14, markeredgewidth=2)
            axes.annotate(f"{mean:.1f}×", (mean, place), (3, 7), textcoords="offset points", fontsize=9)
        labels = [f"{comparison.work}\nvs {comparison.peer}" for comparison in comparisons]
        axes.set_yticks(range(len(labels)), labels, fontsize=9)
        axes.set_ylim(len(labels) - 0.5, -0.6)
        axes.set_title(title, loc="left", fontweight="bold", fontsize=10)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}×")
        axes.axvline(1, color="grey", linewidth=1, zorder=0)
        axes.spines[["top", "right"]].set_visible(False)
    all_axes[-1].set_xlabel(
        "Speed of gpurdma relative to the other library. Left of 1× is slower.\n"
        "Each dot is one measurement, and the bar is their geometric mean.",
        fontsize=9,
    )
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, default=DOCS / "speed.svg", help="an SVG or a PNG")
    options = parser.parse_args()
    page = (DOCS / "performance.md").read_text()
    figure = draw({"On one NVIDIA H200": on_gpu(page), "On two CPU cores": on_cpu(page)})
    # The same figures give the same file.
    with rc_context({"svg.hashsalt": "gpurdma", "svg.fonttype": "none"}):
        figure.savefig(options.file, metadata={"Date": None})


if __name__ == "__main__":
    main()
