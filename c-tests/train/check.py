"""usage: check.py LAUNCHER TRAIN DIGITS digits|other_data|bad_files RANKS

Runs the training example, and holds its output against a reference in f64.
"""

import json
import math
import os
import random
import re
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

LAUNCHER, TRAIN, DIGITS, CHECK, RANKS = sys.argv[1:]
TOLERANCE = 1e-4
SKIPPED = 77
STRUCT_CODES = {"F32": "f", "F64": "d", "I64": "q"}


def train(*arguments):
    command = [LAUNCHER, RANKS, TRAIN, *map(str, arguments)]
    environment = os.environ | {"RANKS_GRACE": "20"}
    return subprocess.run(command, capture_output=True, text=True, env=environment, check=False)


def expect(run, losses, correct, rows):
    print(run.stdout, run.stderr, sep="")
    if run.returncode == SKIPPED:
        sys.exit(SKIPPED)
    assert run.returncode == 0
    heading = run.stdout.split("step 0")[0]
    assert os.environ["GPURDMA_DEVICE"] in heading
    assert os.environ.get("TRAIN_CONNECTION", os.environ["GPURDMA_PROVIDER"]) in heading or RANKS == "1"
    printed = [
        (int(k), float(x)) for k, x in re.findall(r"^step (\d+) loss (\d+\.\d{6})$", run.stdout, re.MULTILINE)
    ]
    last = max(losses)
    assert [k for k, _ in printed] == [k for k in range(last + 1) if k in (1, 10, last) or k % 100 == 0]
    for step, loss in printed:
        if step in losses:
            assert abs(loss - losses[step]) <= TOLERANCE, f"step {step}: {loss}, not {losses[step]}"
    assert re.findall(r"^test .*", run.stdout, re.MULTILINE) == [f"test {correct}/{rows}"]


def digits(_folder):
    expected = json.loads(Path(DIGITS).with_suffix(".expected.json").read_text())
    losses = {int(step): loss for step, loss in expected["loss_after_step"].items()}
    expect(train("--data", DIGITS), losses, expected["test_correct"], expected["test_rows"])


def safetensors(tensors):
    header, body = {}, b""
    for name, (dtype, shape, values) in tensors.items():
        data = struct.pack(f"<{len(values)}{STRUCT_CODES[dtype]}", *values)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [len(body), len(body) + len(data)]}
        body += data
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + body


def as_tensors(x_train, y_train, x_test, y_test):
    def matrix(rows):
        return "F32", [len(rows), len(rows[0])], [value for row in rows for value in row]

    return {
        "x_train": matrix(x_train),
        "y_train": ("I64", [len(y_train)], y_train),
        "x_test": matrix(x_test),
        "y_test": ("I64", [len(y_test)], y_test),
    }


def clusters(rows, columns, classes):
    rng = random.Random(rows)
    centres = [[rng.random() for _ in range(columns)] for _ in range(classes)]
    y_train = [row % classes for row in range(rows)]
    y_test = [row % classes for row in range(11)]

    def points(labels):
        return [[rng.gauss(centre, 0.1) for centre in centres[label]] for label in labels]

    return points(y_train), y_train, points(y_test), y_test


def reference(x_train, y_train, x_test, y_test, steps, rate):
    """The same model, with its gradients worked out by hand."""
    classes, columns = range(max(y_train + y_test) + 1), range(len(x_train[0]))
    mu, s, b = (
        [[0.5 for _ in columns] for _ in classes],
        [[1.0 for _ in columns] for _ in classes],
        [0.0 for _ in classes],
    )

    def logits(x):
        return [b[k] - sum(((x[d] - mu[k][d]) / s[k][d]) ** 2 for d in columns) for k in classes]

    losses = {}
    for step in range(steps + 1):
        scores = [logits(x) for x in x_train]
        totals = [math.log(sum(map(math.exp, row))) for row in scores]
        losses[step] = sum(total - row[y] for total, row, y in zip(totals, scores, y_train)) / len(y_train)
        if step == steps:
            break
        for k in classes:
            slopes = [
                (math.exp(row[k] - t) - (y == k)) / len(y_train) for t, row, y in zip(totals, scores, y_train)
            ]
            b[k] -= rate * sum(slopes)
            for d in columns:
                z = [(x[d] - mu[k][d]) / s[k][d] for x in x_train]
                mu[k][d] -= rate * sum(2 * g * v for g, v in zip(slopes, z)) / s[k][d]
                s[k][d] -= rate * sum(2 * g * v * v for g, v in zip(slopes, z)) / s[k][d]
    correct = sum(max(classes, key=logits(x).__getitem__) == y for x, y in zip(x_test, y_test))
    return losses, correct, len(y_test)


def other_data(folder):
    # Uneven shares; one column; and fewer rows than ranks, with a class that only the test rows have.
    for rows, columns, classes in [(101, 7, 5), (40, 1, 2), (2, 33, 3)]:
        data = clusters(rows, columns, classes)
        path = folder / f"{rows} rows.safetensors"
        path.write_bytes(safetensors(as_tensors(*data)))
        expect(train("--data", path, "--steps", 12, "--lr", 0.1), *reference(*data, 12, 0.1))


def bad_files(folder):
    good = as_tensors(*clusters(6, 3, 2))
    whole = safetensors(good)
    cut_off = "cut.off|truncated|too (short|small)"
    files = [
        (None, "No such file"),
        (b"", cut_off),
        (whole[:30], cut_off),
        (whole[:-5], cut_off),
        (b"label,pixel0,pixel1\n" * 20, "not a safetensors"),
        (safetensors({name: tensor for name, tensor in good.items() if name != "y_test"}), "y_test"),
        (safetensors(good | {"x_train": ("F32", [18], [0.0] * 18)}), "x_train"),
        (safetensors(good | {"x_train": ("F64", [6, 3], [0.0] * 18)}), "x_train"),
        (safetensors(good | {"y_train": ("I64", [5], [0] * 5)}), "y_train"),
        (safetensors(good | {"y_train": ("I64", [1], [0])}), "y_train"),
        (safetensors(good | {"y_train": ("I64", [6, 1], [0] * 6)}), "y_train"),
        (safetensors(good | {"y_train": ("F32", [6], [0.0] * 6)}), "y_train"),
        (safetensors(good | {"y_train": ("I64", [6], [0] * 5 + [-1])}), "y_train|label"),
        (safetensors(good | {"x_test": ("F32", [11, 1], [0.0] * 11)}), "x_test"),
        (safetensors(good | {"y_test": ("I64", [10], [0] * 10)}), "y_test"),
        (safetensors(good | {"x_train": ("F32", [0, 3], []), "y_train": ("I64", [0], [])}), "x_train|rows"),
    ]
    wrong = 0
    for number, (content, cause) in enumerate(files):
        path = folder / f"{number}.safetensors"
        if content is not None:
            path.write_bytes(content)
        run = train("--data", path)
        statuses = [int(status) for status in re.findall(r"rank \d+ exited with (\d+)", run.stderr)]
        is_right = len(statuses) == int(RANKS) and max(statuses) < 126 and re.search(cause, run.stderr)
        print(f"file {number}, for {cause!r}: {'right' if is_right else 'WRONG'}\n{run.stderr}")
        wrong += not is_right
    assert not wrong


with tempfile.TemporaryDirectory() as temporary:
    {"digits": digits, "other_data": other_data, "bad_files": bad_files}[CHECK](Path(temporary))
