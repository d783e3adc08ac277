"""usage: gpt2_ranks.py LAUNCH GPT2

A tiny GPT-2 gives the same losses on four ranks as on one. It needs no PyTorch, which is too slow in an emulator.
"""

import math
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

WIDTH, LENGTH, STEPS = 64, 8, 4


def write_model(work):
    shapes = {"wte.weight": (256, WIDTH), "wpe.weight": (LENGTH, WIDTH)}
    for name, shape in {
        "ln_f": (WIDTH,),
        "h.0.ln_1": (WIDTH,),
        "h.0.ln_2": (WIDTH,),
        "h.0.attn.c_attn": (WIDTH, 3 * WIDTH),
        "h.0.attn.c_proj": (WIDTH, WIDTH),
        "h.0.mlp.c_fc": (WIDTH, 4 * WIDTH),
        "h.0.mlp.c_proj": (4 * WIDTH, WIDTH),
    }.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    random = np.random.default_rng(0)
    weights = {
        name: random.normal(bool(re.search(r"ln_.\.w", name)), 0.1, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    save_file(weights, work / "weights")
    vocabulary = {"starts": np.arange(257), "bytes": np.arange(256, dtype=np.uint8)}
    save_file({"tokens": np.array(list(__doc__.encode() * 2)), **vocabulary}, work / "tokens")


def losses(work, ranks, shard):
    flags = {
        "steps": STEPS,
        "batch": 5,
        "length": LENGTH,
        "rate": 0.03,
        "log": 1,
        "sample": 0,
        "shard": shard,
    }
    flags |= {"weights": work / "weights", "tokens": work / "tokens", "out": work / f"{ranks}-{shard}"}
    command = [
        sys.argv[1],
        str(ranks),
        sys.argv[2],
        *(f"{word}" for k, v in flags.items() for word in (f"--{k}", v)),
    ]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"GPURDMA_LOG": "info"}, check=False
    )
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    assert ranks == 1 or f"is reached by {os.environ['GPURDMA_PROVIDER']}" in done.stderr
    return [float(loss) for loss in re.findall(r"loss (\S+),", done.stdout)]


with tempfile.TemporaryDirectory() as folder:
    write_model(Path(folder))
    expected = losses(Path(folder), 1, 0)
    assert len(expected) == STEPS
    for shard in 0, 1:
        actual = losses(Path(folder), 4, shard)
        assert all(math.isclose(a, b, rel_tol=1e-4) for a, b in zip(actual, expected, strict=True))
