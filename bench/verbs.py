#!/usr/bin/env python3
"""Measures the verbs provider beside libibverbs alone. Without a card, run it under scripts/softroce-vm."""

import argparse
import json
import os
import re
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

ROOT = Path(__file__).resolve().parent.parent
ALLOCATORS = re.compile(r"^c?fn=(malloc|calloc|realloc|posix_memalign)$", re.MULTILINE)


def run(*command: object) -> str:
    return subprocess.run(
        [str(word) for word in command], check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def compiled(name: str, build: Path, folder: str, *libraries: str) -> Path:
    program, lib = Path(folder, name), build.resolve() / "lib"
    link = [f"-L{lib}", f"-Wl,-rpath,{lib},-z,now", "-lgpurdma", *libraries]
    run("cc", "-O2", f"-I{ROOT}/include", ROOT / "bench" / f"{name}.c", "-o", program, *link)
    return program


def scale(options: argparse.Namespace) -> None:
    print("| queue pairs | connect, us | a message, us | destroy, us | KiB |\n" + "|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as folder:
        program = compiled("verbs_scale", options.build, folder)
        for count in (100, 1000):
            print("", count, *run(program, count // 2).split(), "", sep=" | ")


def instructions(options: argparse.Namespace) -> None:
    counts: dict[tuple[str, int, int], dict[str, float]] = {}
    allocating = set()
    with tempfile.TemporaryDirectory() as folder:
        program = compiled("verbs_overhead", options.build, folder, "-libverbs")
        flags = ["--collect-atstart=no", "--compress-strings=no", f"--callgrind-out-file={folder}/profile"]
        run("valgrind", "-q", "--tool=callgrind", *flags, program)
        for path in Path(folder).glob("profile.*"):
            text = path.read_text()
            side, kind, *numbers = re.findall(r"Client Request: (.*)", text)[0].split()
            batch, signaled, rounds = map(int, numbers)
            total = int(re.findall(r"^totals: (\d+)", text, re.MULTILINE)[0])
            counts.setdefault((kind, batch, signaled), {})[side] = total / rounds / batch
            if ALLOCATORS.search(text):
                allocating.add((kind, batch, signaled))
    print("| queue pair | batch | signaled | bare | gpurdma | added | allocates |\n" + "|---" * 7 + "|")
    for case, sides in sorted(counts.items()):
        figures = [round(figure) for figure in (sides["bare"], sides["ours"], sides["ours"] - sides["bare"])]
        print("", *case, *figures, "yes" if case in allocating else "no", "", sep=" | ")


def write_bw(options: argparse.Namespace) -> None:
    os.environ |= {"GPURDMA_PROVIDER": "verbs", "GPURDMA_NIC": options.nic, "GPURDMA_GID_INDEX": options.gid}
    size, count, depth = options.bytes, options.iterations, options.depth
    perf = [options.build / "bin/gpurdma-perf", "qp", "--device", "cpu", "--json", "--case", "write_bw"]
    peer = [
        "ib_write_bw",
        "-F",
        "-N",
        "-d",
        options.nic,
        "-x",
        options.gid,
        f"-s{size}",
        f"-n{count}",
        f"-t{depth}",
    ]
    ours, theirs = [], []
    for _ in range(options.repeats):
        report = run(*perf, "--bytes", size, "--iterations", count, "--depth", depth)
        ours.append(size / json.loads(report.splitlines()[0])["us"])
        with subprocess.Popen(["timeout", "300", *peer], stdout=subprocess.DEVNULL) as server:
            # perftest's own port, in state LISTEN.
            while server.poll() is None and not re.search(
                r":4853 \w+:0000 0A", Path("/proc/net/tcp").read_text()
            ):
                time.sleep(0.1)
            table = run(*peer, "127.0.0.1")
        mebibytes = float(re.findall(rf"^ *{size} +\d+ +\S+ +(\S+)", table, re.MULTILINE)[0])
        theirs.append(mebibytes * 2**20 / 1e6)
        print(f"gpurdma {ours[-1]:.1f} MB/s, ib_write_bw {theirs[-1]:.1f} MB/s", flush=True)
    print(
        f"medians: {median(ours):.1f} and {median(theirs):.1f} MB/s, a ratio of {median(ours) / median(theirs):.2f}"
    )


def main() -> None:
    measures = {"instructions": instructions, "write_bw": write_bw, "scale": scale}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--build", type=Path, default=ROOT / "build", help="a release build's folder")
    parser.add_argument("--nic", default="rxe0")
    parser.add_argument("--gid", default="1")
    parser.add_argument("--bytes", type=int, default=65536)
    parser.add_argument("--iterations", type=int, default=1000)
    parser.add_argument("--depth", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    measures[options.measure](options)


if __name__ == "__main__":
    main()
