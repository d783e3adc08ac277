"""The sections of pytorch.py for ops that index, rearrange, scan and sort."""

import ctypes as c
import itertools
import math
from functools import partial

import binding
import torch
import torch.nn.functional as nn
from comparison import compare, orders_for, ours, random, refuse
from tensors import Tensor, from_torch, op, run, to_torch


def along(name, axis):
    return lambda x, *rest: ours(name)(x, axis, *rest)


def by_index(dtype):
    same = partial(compare, orders=orders_for(dtype))
    for shape, axis, picked in [
        ((4, 5, 3), 1, (4, 7, 3)),
        ((4, 5, 3), -1, (2, 3, 3)),
        ((4, 5), 0, (1, 5)),
        ((4, 37), -1, (4, 1)),
        ((1,), 0, (3,)),
        ((4, 5), 1, (4, 0)),
        ((0, 5), 1, (0, 2)),
    ]:
        x, picks = random(dtype, *shape), torch.randint(shape[axis], picked)
        # PyTorch has no gradient for values that are longer than the indices.
        values, longer = random(dtype, *picked), random(dtype, *(size + 1 for size in picked)).detach()
        same(f"gather along {axis}", along("gather", axis), lambda x, at: x.gather(axis, at), x, picks)
        for name, given in itertools.product(["scatter", "scatter_add"], [values, longer]):
            same(
                name,
                along(name, axis),
                lambda x, at, given: getattr(x, name)(axis, at, given),
                x,
                picks,
                given,
            )
        same("scatter", along("scatter", axis), lambda x, at, one: x.scatter(axis, at, one), x, picks, 1)
    for axis, distinct in (0, (7, 1, 1)), (1, (1, 7, 3)), (2, (4, 1, 1)):
        x, picks = random(dtype, 4, 5, 3), torch.randint(3, distinct)
        picked = [7 if own == axis else size for own, size in enumerate(x.shape)]
        spread, values = ours("broadcast_to", picked), random(dtype, *picked)
        for name, given in ("gather", []), ("scatter", [values]), ("scatter_add", [values]):
            same(
                f"{name} by broadcast indices",
                lambda x, at, *rest: along(name, axis)(x, spread(at), *rest),
                lambda x, at, *rest: getattr(x, name)(axis, at.expand(picked), *rest),
                x,
                picks,
                *given,
            )
    for shape, axis, count in (
        ((5, 3), 0, 9),
        ((2, 3, 4), -2, 1),
        ((3, 4), 1, 40),
        ((3, 4), 1, 0),
        ((3, 0), 0, 2),
    ):
        x, picks = random(dtype, *shape), torch.randint(shape[axis], [count], dtype=torch.int32)
        values = random(dtype, *x.index_select(axis, picks).shape)
        same(
            "index_add", along("index_add", axis), lambda x, *rest: x.index_add(axis, *rest), x, picks, values
        )
    for picked in (3, 20), (), (0, 2):
        same("embedding", ours("embedding"), torch.embedding, random(dtype, 7, 5), torch.randint(7, picked))


def split(x, axis, sizes):
    parts = (c.c_void_p * len(sizes))()
    run("tensor_split", x, axis, sizes, parts)
    return [Tensor(part) for part in parts]


def pad(widths, mode="constant", value=0.0):
    return ours("pad", widths, binding.constant(f"PAD_{mode.upper()}"), value)


def moving(dtype):
    same, x = partial(compare, orders=orders_for(dtype)), random(dtype, 3, 4, 7)
    for axis, start, stop, step in (1, 1, 3, 1), (-1, 1, 99, 2), (0, 0, 3, 1), (2, -2, 7, 5), (1, 2, 2, 1):
        values = random(dtype, *torch.ops.aten.slice(x, axis, start, stop, step).shape)
        same(
            f"slice_update {axis, start, stop, step}",
            lambda x, values: ours("slice_update")(x, axis, start, stop, step, values),
            lambda x, values: x.slice_scatter(values, axis, start, stop, step),
            x,
            values,
        )
    same(
        "slice_update backwards",
        lambda x, values: ours("slice_update")(x, 2, -1, -99, -3, values),
        lambda x, values: x.slice_scatter(values.flip(0).expand(3, 4, 3), 2, 0, 7, 3),
        x,
        random(dtype, 3),
    )
    same(
        "split",
        lambda x: op("concat", split(x, -1, [2, 0, 4, 1])[:0:-1], -1),
        lambda x: torch.cat(x.split([2, 0, 4, 1], -1)[:0:-1], -1),
        x,
    )
    for axis, shape in (0, (2, 3)), (-1, (2, 3)), (0, ()), (1, (0, 2)):
        parts = [random(dtype, *shape) for _ in range(3)]
        same(
            "stack",
            lambda *parts: ours("stack")(list(parts), axis),
            lambda *parts: torch.stack(parts, axis),
            *parts,
        )
    for widths in [1, 2], [0, 3, 2, -1, 1, 1], [-2, -5], [-7, 2], []:
        same(f"pad {widths}", pad(widths, value=1.0), lambda x: nn.pad(x, widths, value=1), x)
    for mode, widths in itertools.product(
        ["reflect", "replicate", "circular"], [[6, 0], [2, 1, 3, 3], [2, -1], [-1, 2]]
    ):
        if dtype.is_floating_point:
            same(f"pad {mode} {widths}", pad(widths, mode), lambda x: nn.pad(x, widths, mode), x)
    for given in x, random(dtype, 2, 0, 1):
        for axes in [-1], [0, 1], []:
            same(f"flip {axes}", ours("flip", axes), lambda x: x.flip(axes or [0, 1, 2]), given)
        for axis, shift in (2, 3), (-2, -9), (0, 6):
            same(f"roll {axis, shift}", ours("roll", axis, shift), lambda x: x.roll(shift, axis), given)
        for name, diagonal in itertools.product(["tril", "triu"], [0, 2, -1, 99]):
            same(f"{name} {diagonal}", ours(name, diagonal), lambda x: getattr(x, name)(diagonal), given)


def topk(x, axis, k, largest):
    both = c.c_void_p(), c.c_void_p()
    run("tensor_topk", x, axis, k, largest, *both)
    return [Tensor(handle.value) for handle in both]


def in_order(dtype):
    same = partial(compare, orders=orders_for(dtype))
    for shape, axis in ((3, 9, 2), 1), ((2, 70), -1), ((1, 3), 0), ((0, 3), 1), ((3, 0), 1):
        x = random(dtype, *shape)
        same("cumsum", ours("cumsum", axis), lambda x: x.cumsum(axis), x)
        for descending in False, True:
            their_sort = partial(torch.sort, dim=axis, descending=descending, stable=True)
            same("sort", ours("sort", axis, descending), lambda x: their_sort(x).values, x)
            same("argsort", ours("argsort", axis, descending), lambda x: their_sort(x).indices, x)
    if dtype != torch.bool:
        x = torch.randperm(120).reshape(3, 40).to(dtype).requires_grad_(dtype.is_floating_point)
        for (axis, k, largest), which in itertools.product(
            [(1, 5, True), (-2, 3, False), (1, 0, True)], (0, 1)
        ):
            same(
                "topk",
                lambda x: topk(x, axis, k, largest)[which],
                lambda x: x.topk(k, axis, largest)[which],
                x,
            )


def folding(dtype):
    same, x = partial(compare, orders=orders_for(dtype)), random(dtype, 3, 7, 2)
    sparse = (x.detach() * (torch.rand(x.shape) < 0.7)).requires_grad_(x.requires_grad)
    for given, (axes, keeps) in itertools.product(
        [x, sparse, random(dtype, 2, 0, 1)], [([1], False), ([0, -1], True), ([], False)]
    ):
        over = axes or [0, 1, 2]

        def product(x):
            for axis in over:
                x = x.prod(axis, True)
            return x if keeps else x.squeeze(over)

        # In a half type PyTorch rounds every partial product.
        exact = (lambda x: product(x.double()).to(dtype)) if dtype.is_floating_point else product
        same(f"prod over {axes}", ours("prod", axes, keeps), exact, given)
        for name in "any", "all":
            same(name, ours(name, axes, keeps), lambda x: getattr(x, name)(over, keeps).bool(), given)
        for correction in [0.0, 1.0] * (dtype.is_floating_point and given.numel() > 0):
            their_var = partial(torch.var, dim=over, correction=correction, keepdim=keeps)
            same(f"var over {axes}", ours("var", axes, keeps, correction), their_var, given)


def awkward_values():
    x = torch.tensor([[1.0, math.nan, -0.0, math.inf, 0.0, -math.inf, 1.0]] * 2, requires_grad=True)
    for descending in False, True:
        compare(
            "argsort",
            ours("argsort", 1, descending),
            lambda x: x.argsort(dim=1, descending=descending, stable=True),
            x,
        )
    for dtype, descending in itertools.product([torch.float32, torch.float64, torch.int64], [False, True]):
        many = torch.cat([torch.randn(3000) * 100, x.detach()[0]]).to(dtype)
        their_sort = partial(torch.argsort, descending=descending, stable=True)
        compare("long argsort", ours("argsort", 0, descending), their_sort, many)
    for shape in [(4, 50257), (200, 1000), (3, 9000, 2)]:
        shares = torch.randn(shape).mul(4).softmax(1)
        rising = to_torch(ours("cumsum", 1)(from_torch(shares)))
        assert (rising.diff(dim=1) >= 0).all()
        torch.testing.assert_close(rising, shares.double().cumsum(1).float(), rtol=1e-5, atol=0)
    compare("tril", ours("tril", 0), torch.tril, x)
    compare("tril", ours("tril", 2**63 - 1), torch.clone, x)
    compare("gather", along("gather", 1), lambda x, at: x.gather(1, at), x, torch.tensor([[5], [1]]))
    compare("any", ours("any", [0], False), lambda x: x.any(0), x)
    far = (random(torch.float32, 2, 50) + 1e3).detach()
    compare("var far from 0", ours("var", [1], False, 1.0), lambda x: x.var(1), far)
    compare("var of one", ours("var", [], False, 1.0), lambda x: x[0] * math.nan, torch.ones(1))
    compare("long cumsum", ours("cumsum", 1), lambda x: x.cumsum(1), random(torch.float64, 2, 9000), orders=2)
    compare(
        "long prod", ours("prod", [0], False), torch.prod, random(torch.float64, 1237, low=0.25), orders=2
    )
    for row in [2, 0.5] * 2048, [0] + [1e30] * 40, [1e-30, 1, 1e30, 1e30], [0, 2, math.inf], [0, math.nan]:
        far = torch.tensor(row)
        compare("prod far from 1", ours("prod", [0], False), lambda x: torch.tensor(math.prod(row)), far)
    for shape in (2, 3), (), (0,):
        compare("one_hot", ours("one_hot", 5), lambda at: nn.one_hot(at, 5), torch.randint(5, shape))


def bad_input():
    x, row = torch.ones(2, 3), torch.tensor([0, 1, 2])
    for bad in 3, -1:
        picks, message = torch.tensor([[0], [bad]]), f"index {bad} is out of range"
        refuse(message, along("gather", 1), x, picks)
        refuse(message, along("scatter", 1), x, picks, x)
        refuse(message, along("scatter_add", 1), x, picks, x)
        refuse(message, along("index_add", 0), x.T, picks[:, 0], torch.ones(2, 2))
        refuse(message, ours("embedding"), x.T, picks)
        refuse(message, ours("one_hot", 3), picks)
    refuse("index -4 is out of range", along("index_select", 1), x, torch.tensor([-4]))
    refuse("are not integers", along("gather", 1), x, x)
    refuse("do not have the rank", along("gather", 1), x, row)
    refuse("longer than", along("gather", 1), x, row[:, None])
    refuse("longer than", along("scatter", 1), x, row[None], torch.ones(1, 2))
    refuse("which is empty", along("gather", 0), torch.ones(0), row)
    refuse("need values of shape [2,3]", along("index_add", 1), x, row, x.T)
    refuse("is not a matrix", ours("embedding"), row, row)
    refuse("does not broadcast to the slice", lambda x, y: op("slice_update", x, 1, 0, 2, 1, y), x, x)
    refuse("add up to 2", lambda x: split(x, 1, [1, 1]), x)
    refuse("negative size", lambda x: split(x, 1, [4, -1]), x)
    refuse("their shapes differ", lambda *parts: op("stack", list(parts), 0), x, x.T)
    refuse("there are 3 widths", pad([1, 1, 1]), x)
    refuse("cut more than", pad([-2, -2]), x)
    refuse("are over 2", pad([3, 0], "reflect"), x)
    refuse("over the limit", pad([2**62, 2**62]), x)
    refuse("has no triangle", ours("triu", 0), row)
    refuse("cannot take 4 elements", lambda x: topk(x, 1, 4, True), x)
    refuse("axis 2 is out of range", ours("cumsum", 2), x)


SECTIONS = [
    *(
        partial(check, dtype)
        for check in (by_index, moving, in_order, folding)
        for dtype in (torch.float64, torch.bfloat16, torch.int32)
    ),
    partial(by_index, torch.bool),
    partial(by_index, torch.float32),
    partial(in_order, torch.bool),
    partial(in_order, torch.float16),
    awkward_values,
    bad_input,
]
