#!/usr/bin/env python3
"""Runs `gpurdma-perf allreduce`, `alltoall` and `sendrecv` in turn with Open MPI, and prints a table.

Both sides run the same code for the data, the timing and the check of the timed results. Open MPI gets an
allocator that keeps its pages. With --tcp, all-reduce runs between two network namespaces, and Gloo runs too.
With --counters it prints the steps and the traffic for 2 to 32 ranks instead.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
SIZES = {8: "8 B", 4 << 10: "4 KiB", 64 << 10: "64 KiB", 4 << 20: "4 MiB", 64 << 20: "64 MiB"}
# Each case, and the command that has it.
CASES = {
    "allreduce": "allreduce",
    "allreduce_apart": "allreduce",
    "alltoall": "alltoall",
    "pingpong": "sendrecv",
    "swap": "sendrecv",
}
SETTINGS = {
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
}

Command = Sequence[object]


def results(command: Command) -> list[dict[str, Any]]:
    words = [str(word) for word in command]
    if not shutil.which(words[0]):
        sys.exit(f"cannot find {words[0]}")
    done = subprocess.run(words, capture_output=True, text=True, env=SETTINGS | os.environ, check=False)
    if done.returncode != 0:
        sys.exit(f"{words[0]} failed:\n{done.stderr}")
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]


def print_table(heading: list[str], rows: Iterable[list[str]]) -> None:
    print("| " + " | ".join(heading) + " |\n|" + "---|" * len(heading))
    for cells in rows:
        print("| " + " | ".join(cells) + " |", flush=True)


def medians(commands: list[Command], repeat: int) -> dict[str, list[float]]:
    """For each case that the commands report, its time at each size. The commands take turns."""
    times: dict[str, dict[int, list[float]]] = {}
    for command in commands * repeat:
        for result in results(command):
            times.setdefault(result["case"], {}).setdefault(result["bytes"], []).append(result["us"])
    return {case: [median(us) for us in by_size.values()] for case, by_size in times.items()}


def figure(us: float) -> str:
    return f"{us:.{2 if us < 100 else 0}f}"


def ours(options: argparse.Namespace, case: str, *flags: object) -> Command:
    cases = f"{case},{case}_pointer"
    return [
        options.perf,
        CASES[case],
        "--json",
        "--device",
        "cpu",
        "--case",
        cases,
        "--busy",
        options.busy,
        *flags,
    ]


def compare(options: argparse.Namespace, mpi_program: Path) -> Iterator[list[str]]:
    for case in options.case:
        own = ours(options, case, "--ranks", options.ranks, "--time", options.time)
        peer = ["mpirun", "-n", options.ranks, mpi_program, case, options.time, options.busy, *SIZES]
        us = medians([own, peer], options.repeat)
        for size, tensor, pointer, mpi in zip(
            SIZES.values(), us[case], us[f"{case}_pointer"], us["Open MPI"], strict=True
        ):
            yield [
                case,
                size,
                *map(figure, (tensor, pointer, mpi)),
                f"{tensor / mpi:.2f}",
                f"{pointer / mpi:.2f}",
            ]


def compare_over_tcp(options: argparse.Namespace, mpi_program: Path) -> Iterator[list[str]]:
    # mpirun has to use the cable between the namespaces too.
    launch = [
        "env",
        "-u",
        "OMPI_MCA_oob_tcp_if_include",
        "LAUNCHER=two-hosts",
        ROOT / "c-tests/train/launch",
        2,
    ]
    as_torch_rank = (
        "export RANK=$OMPI_COMM_WORLD_RANK WORLD_SIZE=2 MASTER_PORT=29500 GLOO_SOCKET_IFNAME=near; "
        '[ "$RANK" = 0 ] || GLOO_SOCKET_IFNAME=far; exec "$@"'
    )
    gloo = [
        "sh",
        "-c",
        as_torch_rank,
        "sh",
        sys.executable,
        ROOT / "bench/group_gloo.py",
        options.time,
        *SIZES,
    ]
    commands = (
        ours(options, "allreduce", "--time", options.time),
        [mpi_program, "allreduce", options.time, options.busy, *SIZES],
        gloo,
    )
    us = medians([[*launch, *command] for command in commands], options.repeat)
    columns = (us[case] for case in ("allreduce", "allreduce_pointer", "Open MPI", "Gloo"))
    for size, *times in zip(SIZES.values(), *columns, strict=True):
        yield [size, *map(figure, times), f"{times[0] / times[2]:.2f}", f"{times[0] / times[3]:.2f}"]


def count(options: argparse.Namespace) -> Iterator[list[str]]:
    for ranks in 2, 3, 4, 7, 8, 16, 31, 32:
        small, large = (
            results(ours(options, "allreduce", "--ranks", ranks, "--bytes", size, "--time", 0))
            for size in (8, "4M")
        )
        yield [str(ranks), str(small[0]["steps"]), *(f"{run['sent_over_least']:.3f}" for run in large)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--perf", default="gpurdma-perf", metavar="PROGRAM", help="where gpurdma-perf is")
    parser.add_argument("--case", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--time", type=int, default=100, metavar="MS", help="how long to time each size")
    parser.add_argument("--repeat", type=int, default=5, help="runs of each side, whose median counts")
    parser.add_argument(
        "--busy", type=int, default=0, help="threads that compute beside each rank, but not Gloo's"
    )
    parser.add_argument("--tcp", action="store_true", help="between two network namespaces")
    parser.add_argument("--counters", action="store_true", help="show steps and traffic, not times")
    options = parser.parse_args()
    if options.counters:
        heading = ["Ranks", "Steps, 8 B", "Sent / least, 4 MiB tensor", "Sent / least, 4 MiB malloc"]
        print_table(heading, count(options))
        return
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder) / "group_mpi"
        sources = ROOT / "bench/group_mpi.c", ROOT / "tools/perf/group_workload.c"
        results(["mpicc", "-O2", "-pthread", "-o", program, *sources, "-lm"])
        if options.tcp:
            heading = ["Size", "Tensor", "malloc", "Open MPI", "Gloo", "Tensor / MPI", "Tensor / Gloo"]
            print_table(heading, compare_over_tcp(options, program))
        else:
            heading = ["Case", "Size", "Tensor", "malloc", "Open MPI", "Tensor / MPI", "malloc / MPI"]
            print_table(heading, compare(options, program))


if __name__ == "__main__":
    main()
