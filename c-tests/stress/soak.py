"""usage: soak.py SECONDS LAUNCHER TRAIN DIGITS

Runs the main job on two ranks for that long. After its first tenth, no rank's memory, mappings, descriptors
or threads grow.
"""

import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SECONDS, LAUNCHER, TRAIN, DIGITS = sys.argv[1:]
SAMPLES = 100
# The heap's high-water mark moves by a few pages as threads interleave.
SLACK = {"resident KiB": 1024, "mappings": 4, "descriptors": 0, "threads": 0}


def holdings(process):
    folder = Path("/proc") / process
    return {
        "resident KiB": int((folder / "status").read_text().split("VmRSS:")[1].split()[0]),
        "mappings": (folder / "maps").read_text().count("\n"),
        "descriptors": len(list((folder / "fd").iterdir())),
        "threads": len(list((folder / "task").iterdir())),
    }


with tempfile.TemporaryFile("w+") as output:
    job = subprocess.Popen([LAUNCHER, "2", TRAIN, "--data", DIGITS, "--steps", str(10**12)], stdout=output)
    history = {}
    try:
        for sample in range(SAMPLES):
            time.sleep(float(SECONDS) / SAMPLES)
            assert job.poll() is None, "the job has ended"
            if sample == SAMPLES // 10:
                children = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
                is_rank = lambda child: (Path("/proc") / child / "exe").resolve() == Path(TRAIN).resolve()
                history = {child: [] for child in children if is_rank(child)}
            for rank, samples in history.items():
                samples.append(holdings(rank))
    finally:
        job.terminate()
        job.wait()
    output.seek(0)
    *_, last_whole_line, _ = output.read().splitlines()

print(last_whole_line)
_, step, _, loss = last_whole_line.split()
assert len(history) == 2 and int(step) >= 1000 and math.isfinite(float(loss))
for samples in history.values():
    for name, slack in SLACK.items():
        first, most = samples[0][name], max(sample[name] for sample in samples)
        print(f"{name}: {first} at first, {most} at most")
        assert most <= first + slack
