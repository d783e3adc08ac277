#!/usr/bin/env python3
"""Runs `gpurdma-perf allreduce` beside its peer, and prints a table: Open MPI on the CPU, Gloo on a GPU.

With --counters it prints the steps and the traffic for 2 to 32 ranks instead.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import median
from typing import Any

BENCH = Path(__file__).resolve().parent
SIZES = {8: "8 B", 64 << 10: "64 KiB", 4 << 20: "4 MiB", 64 << 20: "64 MiB"}
TITLES = {"allreduce": "gpurdma, tensor", "allreduce_pointer": "gpurdma, pointer"}
ON_THIS_HOST = {
    "GLOO_SOCKET_IFNAME": "lo",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}


def results(command: Sequence[object]) -> list[dict[str, Any]]:
    words = [str(word) for word in command]
    if not shutil.which(words[0]):
        sys.exit(f"cannot find {words[0]}")
    done = subprocess.run(words, capture_output=True, text=True, env=ON_THIS_HOST | os.environ, check=False)
    if done.returncode != 0:
        sys.exit(f"{words[0]} failed:\n{done.stderr}")
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]


def print_table(heading: list[str], rows: Iterable[list[str]]) -> None:
    for cells in heading, ["---", *["---:"] * (len(heading) - 1)], *rows:
        print("| " + " | ".join(cells) + " |", flush=True)


def compare(ours: list[object], options: argparse.Namespace, folder: Path) -> None:
    if options.device == "cpu":
        results(["mpicc", "-O2", "-o", folder / "peer", BENCH / "allreduce_mpi.c"])
        title, peer = "Open MPI", ["mpirun", "-n", options.ranks, folder / "peer"]
    else:
        launcher = [BENCH.parent / "scripts/ranks", options.ranks]
        title, peer = "Gloo", [*launcher, sys.executable, BENCH / "allreduce_gloo.py", "cuda"]
    commands = [*ours, "--ranks", options.ranks, "--time", options.time], [*peer, options.time, *SIZES]
    runs = [result for _ in range(options.repeat) for command in commands for result in results(command)]

    def row(size: int) -> list[str]:
        *own, theirs = (
            median(run["us"] for run in runs if (run["case"], run["bytes"]) == (case, size))
            for case in (*TITLES, title)
        )
        times = [f"{us:.{2 if us < 100 else 0}f}" for us in (*own, theirs)]
        return [SIZES[size], *times, *(f"{theirs / us:.2f}" for us in own)]

    ratios = [f"{title} / {kind}" for kind in ("tensor", "pointer")]
    print_table(["size", *(f"{name}, us" for name in (*TITLES.values(), title)), *ratios], map(row, SIZES))


def count(ours: list[object]) -> None:
    def row(ranks: int) -> list[str]:
        small, large = (
            results([*ours, "--ranks", ranks, "--bytes", size, "--time", 0]) for size in (8, "4M")
        )
        return [str(ranks), str(small[0]["steps"]), *(f"{run['sent_over_least']:.3f}" for run in large)]

    heading = ["ranks", "steps, 8 B", "sent / least, 4 MiB tensor", "sent / least, 4 MiB pointer"]
    print_table(heading, map(row, (2, 3, 4, 7, 8, 16, 31, 32)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--perf", default="gpurdma-perf", metavar="PROGRAM", help="where gpurdma-perf is")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--time", type=int, default=100, metavar="MS", help="how long to time each size")
    parser.add_argument("--repeat", type=int, default=7, help="runs of each side, whose median counts")
    parser.add_argument("--counters", action="store_true", help="show steps and traffic, not times")
    options = parser.parse_args()
    ours = [options.perf, "allreduce", "--json", "--device", options.device]
    if options.counters:
        count(ours)
    else:
        with tempfile.TemporaryDirectory() as folder:
            compare(ours, options, Path(folder))


if __name__ == "__main__":
    main()
