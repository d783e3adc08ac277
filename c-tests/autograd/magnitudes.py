"""Holds means, variances, norms and products to mpmath over each type's whole range, where plain sums overflow."""

import random
import sys
from functools import cache, partial

import binding
import mpmath as mp
import tensors
import torch
from tensors import differentiate, from_torch, op, run, to_torch

# Enough for differences of 1e-40 beside a value of 1e308, three times over.
mp.mp.dps = 500
TOLERANCES = {torch.float32: 1e-5, torch.float64: 1e-13, torch.bfloat16: 2e-2}
SHAPE = [0.3, -1, 0.9, 0.95, 0.1, 0.8, -0.4, 0.7, 0.6]
UPSTREAM = [1, -0.5, 0.25, 2, 0.75, -1, 0.5, 1.5, -0.25]
DIRECTION = [1, 2, -1, 0.5, 0, -2, 1, 1, -0.5]
NORMS = [
    ("layer_norm", True, [1, None, None]),
    ("rms_norm", False, [1, None]),
    ("batch_norm", True, [0, None, None, None, None, True, 0.1]),
]
failures, compared = [], 0


def mean(row):
    return [mp.fsum(row) / len(row)]


def variance(row):
    centre = mean(row)[0]
    return [mp.fsum((x - centre) ** 2 for x in row) / (len(row) - 1)]


@cache
def norm(centres, epsilon):
    def exact(row):
        centre = mean(row)[0] if centres else 0
        deviation = mp.sqrt(mean([(x - centre) ** 2 for x in row])[0] + epsilon)
        return [(x - centre) / deviation for x in row]

    return exact


def slopes(exact, row, reach, order):
    """The gradient of the weighted results, differentiated `order - 1` more times along DIRECTION * reach."""
    step = mp.mpf(10) ** -20

    def weighted(moves):
        return mp.fdot(UPSTREAM, exact([x + move * reach * step for x, move in zip(row, moves)]))

    def along(moves, times):
        if not times:
            return weighted(moves)
        ahead, behind = ([move + sign * own for move, own in zip(moves, DIRECTION)] for sign in (1, -1))
        return (along(ahead, times - 1) - along(behind, times - 1)) / (2 * step)

    units = [[int(at == own) for at in range(len(row))] for own in range(len(row))]
    return [
        (along(unit, order - 1) - along([-one for one in unit], order - 1)) / (2 * step * reach)
        for unit in units
    ]


def compare(label, dtype, actual, expected, size=0):
    """To an error that is relative to the largest of `expected` and `size`."""
    global compared
    limits, size = torch.finfo(dtype), max(size, *map(abs, expected))
    for got, wanted in zip(actual, expected, strict=True):
        compared += 1
        if abs(wanted) > limits.max:
            is_right = got == mp.sign(wanted) * mp.inf
        else:
            is_right = abs(got - wanted) <= TOLERANCES[dtype] * size + 4 * limits.tiny * limits.eps
        if not is_right:
            failures.append(f"{label} in {dtype}: {got}, not {mp.nstr(wanted, 17)}")
            return


def rows_of(dtype, epsilon):
    limits = torch.finfo(dtype)
    sizes = [
        limits.tiny * 64,
        limits.tiny**0.6,
        1,
        limits.max**0.49,
        limits.max**0.52,
        limits.max**0.8,
        limits.max,
    ]
    rows = [[size * x for x in SHAPE] for size in sizes]
    # One that a sample of the row does not show, and one far from 0.
    rows += [[*SHAPE[:-1], limits.max**0.9], [limits.max**0.52 * (1 + x / 8) for x in SHAPE]]
    return rows + [[size] * len(SHAPE) for size in (-limits.max, limits.max**0.7) if epsilon]


def check_rows(name, function, exact, dtype, epsilon, orders):
    x = torch.tensor(rows_of(dtype, epsilon), dtype=torch.float64).to(dtype).requires_grad_()
    rows = [[mp.mpf(value) for value in row] for row in x.tolist()]
    # How far a row may move before the function bends.
    spreads = [abs(row[0]) if name == "rms_norm" else 0 for row in rows]
    spreads = [max(own, max(row) - min(row), mp.sqrt(epsilon)) for own, row in zip(spreads, rows)]
    reaches = [mp.ldexp(1, int(mp.log(spread, 2)) - 5) for spread in spreads]
    moves = torch.tensor([[float(reach * own) for own in DIRECTION] for reach in reaches], dtype=dtype)
    given = from_torch(x)
    results = [function(given)]
    upstream = from_torch(torch.tensor([UPSTREAM[: len(exact(rows[0]))]] * len(rows), dtype=dtype))
    for order in range(orders):
        weights = from_torch(moves) if order else upstream
        results += differentiate(results[-1], weights, [given], binding.constant("GRAD_DIFFERENTIABLE"))
    results += differentiate(results[0], upstream, [given])
    run("tensor_eval", results)
    values, *derivatives, plain = (to_torch(result).tolist() for result in results)
    for at, (row, reach) in enumerate(zip(rows, reaches)):
        label, first = f"{name} with epsilon {epsilon}, row {at}", slopes(exact, row, reach, 1)
        compare(label, dtype, values[at], exact(row))
        compare(f"gradient of {label}", dtype, plain[at], first)
        for order, own in enumerate(derivatives, 1):
            expected = slopes(exact, row, reach, order)
            size = max(map(abs, first)) / 32 ** (order - 1)
            compare(f"derivative {order} of {label}", dtype, own[at], expected, size)
    tensors.reset()


def pooled(x):
    return op("squeeze", op("avg_pool", op("unsqueeze", x, 1), [len(SHAPE)], None), 1)


def statistics(dtype):
    check = partial(check_rows, dtype=dtype)
    # These have no epsilon, but with one they get the constant rows too.
    check("mean", lambda x: op("mean", x, [1], True), mean, epsilon=1, orders=1)
    check("avg_pool", pooled, mean, epsilon=1, orders=1)
    check("var", lambda x: op("var", x, [1], True, 1.0), variance, epsilon=1e-300, orders=2)
    for epsilon in 1e-5, 0.0:
        for name, centres, arguments in NORMS:
            function = partial(
                lambda x, name, more: op(name, x, *more), name=name, more=[*arguments, epsilon]
            )
            check(name, function, norm(centres, epsilon), epsilon=epsilon, orders=3)


def long_rows(dtype):
    """Their sums overflow although every element is far from it, and they take more than one block."""
    limits, signs = torch.finfo(dtype), torch.tensor([1, -1] * 150_000, dtype=dtype)
    huge, large = (2.0 ** int(mp.log(size, 2)) for size in (limits.max / 4000, limits.max**0.5 / 4))
    for label, result, expected in (
        ("mean", op("mean", from_torch((signs + 2) * huge), [0], False), 2 * huge),
        ("var", op("var", from_torch(signs * large), [0], False, 0.0), large**2),
        ("layer_norm", op("layer_norm", from_torch((signs + 2) * huge), 1, None, None, 1e-5), 1),
        ("rms_norm", op("rms_norm", from_torch(signs * huge), 1, None, 1e-5), 1),
    ):
        compare(f"long {label}", dtype, to_torch(result).flatten()[:1].tolist(), [expected])
    logits, targets = torch.tensor([[0, 1000 * huge]] * 16, dtype=dtype), torch.zeros(16, dtype=torch.int64)
    loss = op("cross_entropy", from_torch(logits), 1, from_torch(targets), -100, True)
    compare("mean of losses", dtype, [to_torch(loss).item()], [logits[0, 1].item()])
    tensors.reset()


def running_statistics(dtype):
    """A batch whose sum of squares overflows, though its variance does not."""
    size = torch.finfo(dtype).max ** 0.5
    x = torch.tensor([[size * own for own in SHAPE]], dtype=torch.float64).to(dtype)
    kept = [from_torch(torch.zeros(1, dtype=dtype)) for _ in range(2)]
    op("batch_norm", from_torch(x), 0, None, None, *kept, True, 1.0, 1e-5)
    row = [mp.mpf(value) for value in x[0].tolist()]
    for own, exact in zip(kept, (mean, variance)):
        compare(f"running {exact.__name__}", dtype, to_torch(own).tolist(), exact(row))
    tensors.reset()


def products(dtype):
    limits, rng = torch.finfo(dtype), random.Random(0)
    big, small = limits.max**0.9, limits.max**-0.9
    climb = [big] * 150 + [small] * 150
    rows = [
        [*climb, -3],
        [*reversed(climb), 3],
        [*climb, 0],
        [0, *climb[1:], 0],
        [big, big, *[1] * 299],
        [small, small, *[1] * 299],
        [limits.tiny * limits.eps, *[1.99] * 120, *[1] * 180],
        [rng.choice([-1, 1]) * rng.uniform(0.5, 1.6) for _ in range(301)],
    ]
    x = torch.tensor(rows, dtype=torch.float64).to(dtype).requires_grad_()
    given = from_torch(x)
    result = op("prod", given, [1], False)
    (gradient,) = differentiate(result, None, [given], binding.constant("GRAD_DIFFERENTIABLE"))
    (plain,) = differentiate(result, None, [given], binding.constant("GRAD_KEEP_GRAPH"))
    (second,) = differentiate(op("slice", gradient, 1, 300, 301, 1), None, [given])
    run("tensor_eval", [result, gradient, plain, second])
    found = zip(*(to_torch(own).tolist() for own in (result, gradient, plain, second)))
    for at, (row, (value, *gradients, bends)) in enumerate(zip(x.tolist(), found)):

        def without(*left_out, row=row):
            return [mp.fprod(own for index, own in enumerate(row) if index not in left_out)]

        compare(f"prod of row {at}", dtype, [value], without())
        for index in 0, 1, 200, 300:
            for own in gradients:
                compare(f"gradient {index} of prod of row {at}", dtype, [own[index]], without(index))
            expected = [0] if index == 300 else without(index, 300)
            compare(f"derivative 2 by {index} of prod of row {at}", dtype, [bends[index]], expected)
    tensors.reset()


def higher_derivatives_of_products(dtype):
    """Along directions of every size, where the derivatives before are out of range."""
    big, small = (torch.finfo(dtype).max ** power for power in (0.9, -0.9))
    sizes, rng = [big, big**0.5, 1.5, 0, small**0.5, small], random.Random(1)
    x, *directions = (
        torch.tensor([[rng.choice(sizes) for _ in range(5)] for _ in range(60)], dtype=torch.float64)
        .to(dtype)
        .requires_grad_()
        for _ in range(3)
    )

    def exact(row, moves):
        if not moves:
            return mp.fprod(row.values())
        return mp.fsum(moves[0][own] * exact(without(row, own), moves[1:]) for own in row)

    def without(row, left_out):
        return {own: value for own, value in row.items() if own != left_out}

    given, first, second = map(from_torch, (x, *directions))
    upstream = from_torch(torch.ones(60, dtype=dtype).requires_grad_())
    again = binding.constant("GRAD_DIFFERENTIABLE")
    (gradient,) = differentiate(op("prod", given, [1], False), upstream, [given], again)
    bend, along_first = differentiate(gradient, first, [given, upstream], again)
    third, of_direction = differentiate(bend, second, [given, first])
    results = [bend, third, of_direction, along_first]
    run("tensor_eval", results)
    *gradients, along_first = (to_torch(own).tolist() for own in results)
    for at, values in enumerate(x.tolist()):
        row, moves = dict(enumerate(values)), [own[at].tolist() for own in directions]
        compare(f"slope of prod of row {at}", dtype, [along_first[at]], [exact(row, moves[:1])])
        for kind, (own, along) in enumerate(zip(gradients, (moves[:1], moves, moves[1:]))):
            for index in row:
                expected = [exact(without(row, index), along)]
                compare(f"derivative of kind {kind} of prod of row {at}", dtype, [own[at][index]], expected)
    tensors.reset()


def an_infinite_factor_spoils_only_the_derivatives_that_have_it(dtype):
    for length in 3, 5, 6:
        x = from_torch(torch.tensor([2, torch.inf, *[2] * (length - 2)], dtype=dtype).requires_grad_())
        result = op("prod", x, [0], False)
        for order in range(1, length + 1):
            (result,) = differentiate(result, None, [x], binding.constant("GRAD_DIFFERENTIABLE"))
            finite = mp.ff(length - 1, order - 1) * 2 ** (length - order)
            for index, own in enumerate(to_torch(result).tolist()):
                expected = finite if index == 1 or order == length else mp.inf
                compare(
                    f"derivative {order} of a prod of {length} with an infinity", dtype, [own], [expected]
                )
    tensors.reset()


def norms_at_the_ends_of_the_range(dtype):
    limits = torch.finfo(dtype)
    x = (
        torch.tensor([[limits.tiny / 16 * own for own in SHAPE]], dtype=torch.float64)
        .to(dtype)
        .requires_grad_()
    )
    row, upstream = [mp.mpf(value) for value in x[0].tolist()], torch.tensor([UPSTREAM], dtype=dtype) / 2**20
    for name, centres, arguments in NORMS:
        given = from_torch(x)
        (gradient,) = differentiate(op(name, given, *arguments, 0.0), from_torch(upstream), [given])
        expected = [own / 2**20 for own in slopes(norm(centres, 0.0), row, mp.mpf(limits.tiny), 1)]
        compare(f"gradient of {name} of subnormal numbers", dtype, to_torch(gradient)[0].tolist(), expected)
    x, centre, spread = (
        from_torch(torch.tensor(own, dtype=dtype)) for own in ([[limits.max, 0]], [-limits.max], [16])
    )
    result = op("batch_norm", x, 0, None, None, centre, spread, False, 0.1, 0.0)
    compare("batch_norm in inference", dtype, to_torch(result)[0].tolist(), [limits.max / 2, limits.max / 4])
    tensors.reset()


def upstream_gradients_that_bring_a_slope_into_range(dtype):
    huge = 2.0 ** int(mp.log(torch.finfo(dtype).max * 0.75, 2))
    for name, arguments, row, expected in (
        ("var", [[0], True, 1.0], [1.5 * huge, -1.5 * huge], [3, -3]),
        ("prod", [[0], True], [huge, 4, 4], [16 / huge, 4, 4]),
    ):
        x, upstream = from_torch(torch.tensor(row, dtype=dtype).requires_grad_()), 2**20 / huge
        (gradient,) = differentiate(
            op(name, x, *arguments), from_torch(torch.tensor([upstream], dtype=dtype)), [x]
        )
        compare(
            f"scaled gradient of {name}",
            dtype,
            to_torch(gradient).tolist(),
            [2**20 * own for own in expected],
        )
    tensors.reset()


for dtype in TOLERANCES:
    for section in (
        statistics,
        long_rows,
        running_statistics,
        products,
        higher_derivatives_of_products,
        an_infinite_factor_spoils_only_the_derivatives_that_have_it,
        norms_at_the_ends_of_the_range,
        upstream_gradients_that_bring_a_slope_into_range,
    ):
        section(dtype)

print(*failures, f"{len(failures)} failures in {compared} values", sep="\n")
sys.exit(bool(failures))
