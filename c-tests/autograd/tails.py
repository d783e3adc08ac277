"""Holds functions and their first three derivatives to a relative error, far into both tails, against mpmath."""

import sys
from functools import cache, partial

import binding
import mpmath as mp
import tensors
import torch
from tensors import differentiate, from_torch, op, run, to_torch

# Enough for differences to show a third derivative of 1e-300 beside a value of 1.
mp.mp.dps = 380
# Rounding an exponent of 100, or of 700, costs that many units.
TOLERANCES = {torch.float32: 4e-5, torch.float64: 1e-12, torch.bfloat16: 5e-3}
FAR = [-700, -300, -80, -36, -26, -20, -12.9, -9.1, -5.5, -3.3, 3.3, 5.5, 9.1, 12.9, 20, 26, 80, 300, 700]
TINY = [-1e-25, -1e-6, 1e-6, 1e-25]
WIDE = [1e-30, 1e-9, 0.3, 1e4, 1e9, 1e30]


def sigmoid(x):
    return 1 / (1 + mp.exp(-x))


def softmax(x):
    """Of the first in the row [x, 0, -1]."""
    return mp.exp(x) / (mp.exp(x) + 1 + mp.exp(-1))


def in_a_row(name):
    def first(x):
        row = op(
            "concat",
            [
                op("unsqueeze", x, 1),
                op("unsqueeze", op("zeros_like", x), 1),
                op("unsqueeze", op("full_like", x, -1.0), 1),
            ],
            1,
        )
        return op("slice", op(name, row, 1), 1, 0, 1, 1)

    return first


def loss_of_first(x):
    row = op("stack", [x, op("zeros_like", x), op("full_like", x, -1.0)], 1)
    return op("cross_entropy", row, 1, op("cast", op("zeros_like", x), torch.int64), -100, False)


def beside_zero(x):
    return op(
        "logsumexp",
        op("concat", [op("unsqueeze", part, 1) for part in (x, op("zeros_like", x))], 1),
        [1],
        False,
    )


CASES = [
    ("sigmoid", sigmoid, FAR + TINY),
    ("tanh", mp.tanh, FAR + TINY),
    ("erf", mp.erf, FAR + TINY),
    ("erfc", mp.erfc, FAR + TINY),
    ("gelu", lambda x: x * mp.ncdf(x), FAR + TINY),
    ("gelu_tanh", lambda x: x * sigmoid(mp.sqrt(8 / mp.pi) * (x + mp.mpf("0.044715") * x**3)), FAR + TINY),
    ("silu", lambda x: x * sigmoid(x), FAR + TINY),
    ("softplus", lambda x: mp.log1p(mp.exp(x)), FAR + TINY),
    ("exp", mp.exp, FAR),
    ("expm1", mp.expm1, FAR + TINY),
    ("tan", mp.tan, FAR + TINY + [1.5707963]),
    ("log", mp.log, WIDE),
    ("log1p", mp.log1p, WIDE + [-0.99]),
    ("sqrt", mp.sqrt, WIDE),
    ("rsqrt", lambda x: 1 / mp.sqrt(x), WIDE),
    (("div", lambda x: op("div", op("full_like", x, 3.0), x)), lambda x: 3 / x, WIDE),
    (("pow", lambda x: op("pow", x, op("full_like", x, 2.5))), lambda x: x**2.5, WIDE),
    (("square", lambda x: op("pow", x, op("scalar", 2.0))), lambda x: x**2, WIDE),
    (("power of 3", lambda x: op("pow", op("full_like", x, 3.0), x)), lambda x: 3**x, FAR),
    (("atan2 by y", lambda x: op("atan2", x, op("ones_like", x))), mp.atan, WIDE + TINY),
    (("atan2 by x", lambda x: op("atan2", op("ones_like", x), x)), lambda x: mp.atan2(1, x), WIDE + FAR),
    (("softmax", in_a_row("softmax")), softmax, FAR),
    (("log_softmax", in_a_row("log_softmax")), lambda x: mp.log(softmax(x)), FAR),
    (("cross_entropy", loss_of_first), lambda x: -mp.log(softmax(x)), FAR),
    (("logsumexp", beside_zero), lambda x: mp.log1p(mp.exp(x)), FAR),
]
failures, compared = [], 0


@cache
def reference(exact, point):
    """The value and three derivatives. mpmath's own diff would work with four times the digits."""
    step = abs(mp.mpf(point)) / 10**16
    a, b, c, d, e = (exact(point + offset * step) for offset in range(-2, 3))
    return c, (d - b) / (2 * step), (d - 2 * c + b) / step**2, (e - 2 * d + 2 * b - a) / (2 * step**3)


def derivatives(function, x):
    results = [function(x)]
    for _ in range(3):
        results += differentiate(results[-1], None, [x], binding.constant("GRAD_DIFFERENTIABLE"))
    # A gradient that is not differentiated again may come from another formula.
    results += differentiate(results[0], None, [x])
    run("tensor_eval", results)
    return zip(*(to_torch(result).flatten().tolist() for result in results))


for name, exact, points in CASES:
    name, function = (name, partial(op, name)) if isinstance(name, str) else name
    for dtype, tolerance in TOLERANCES.items():
        x, limits = torch.tensor(points, dtype=torch.float64).to(dtype).requires_grad_(), torch.finfo(dtype)
        for point, results in zip(x.tolist(), derivatives(function, from_torch(x))):
            for order, actual in (1, results[-1]), *enumerate(results[:-1]):
                expected = reference(exact, point)[order]
                # Past an overflow, the next derivative has nothing to start from.
                if abs(expected) > limits.max:
                    break
                compared += 1
                if not abs(actual - expected) <= tolerance * abs(expected) + 1000 * limits.tiny:
                    failures.append(
                        f"derivative {order} of {name} at {point} in {dtype}: {actual}, not {mp.nstr(expected, 17)}"
                    )
        tensors.reset()

print(*failures, f"{len(failures)} failures in {compared} values", sep="\n")
sys.exit(bool(failures))
