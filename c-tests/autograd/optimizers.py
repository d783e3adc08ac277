"""The sections of pytorch.py for the optimisers."""

import itertools
import math
import tempfile
from functools import partial
from pathlib import Path

import binding
import safetensors.torch
import torch
from comparison import expect, random
from tensors import CONTEXT, LASTING, SCOPE, LibraryError, call, create, from_torch, op, reset, run, to_torch

# Each weight's shape, decay and rate factor. The loss does not use the last.
WEIGHTS = [((5, 7), 0.1, 1.0), ((7,), 0.0, 1.0), ((), 0.1, 0.5), ((7,), 0.1, 1.0), ((3,), 0.1, 1.0)]
RULES = {
    ("sgd", 0.0, False): torch.optim.SGD,
    ("sgd", 0.9, False): partial(torch.optim.SGD, momentum=0.9),
    ("sgd", 0.8, True): partial(torch.optim.SGD, momentum=0.8, nesterov=True),
    ("adamw", 0.8, 0.99, 1e-3): partial(torch.optim.AdamW, betas=(0.8, 0.99), eps=1e-3),
}
ADAMW = list(RULES)[-1]


def batch(step):
    return torch.randn(4, 5, generator=torch.Generator().manual_seed(step), dtype=torch.float64)


def rate(step):
    return 0.05 / (1 + step)


class Run:
    def __init__(self, dtype, rule=ADAMW, **options):
        torch.manual_seed(3)
        self.dtype, self.first = dtype, [random(dtype, *shape) for shape, *_ in WEIGHTS]
        self.weights = [from_torch(value, LASTING) for value in self.first]
        options = binding.struct("gpurdma_optimizer_options", **options)
        self.handle = create(f"optimizer_create_{rule[0]}", CONTEXT, *rule[1:], options)
        for number, (weight, (_, *settings)) in enumerate(zip(self.weights, WEIGHTS)):
            call("optimizer_add", self.handle, f"w{number}".encode(), weight, *settings)

    def backward(self, step, factor=1.0):
        matrix, bias, scale, gain, _ = self.weights
        hidden = op("tanh", op("add", op("matmul", from_torch(batch(step).to(self.dtype)), matrix), bias))
        total = op("sum", op("cast", op("mul", op("mul", hidden, gain), scale), torch.float64), [], False)
        loss = op("mul", total, from_torch(factor))
        call("scope_keep", SCOPE, loss)
        reset()
        run("optimizer_backward", self.handle, loss)
        call("tensor_destroy", loss)

    def step(self, step, factor=1.0):
        self.backward(step, factor)
        run("optimizer_step", self.handle, rate(step))

    def info(self):
        info = binding.struct("gpurdma_optimizer_info")
        call("optimizer_query", self.handle, info)
        return info

    def saved(self):
        with tempfile.TemporaryDirectory() as folder:
            call("optimizer_save", self.handle, f"{folder}/file".encode(), None)
            return Path(folder, "file").read_bytes()

    def load(self, contents):
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_bytes(contents)
            archive = create("archive_open", file.name.encode())
        try:
            call("optimizer_load", self.handle, archive)
        finally:
            call("archive_destroy", archive)


def counters():
    values = binding.struct("gpurdma_counters")
    call("context_counters", CONTEXT, values)
    return values


def follows_pytorch(dtype, tolerance):
    for (rule, their_rule), limit in itertools.product(RULES.items(), [0, 4]):
        own = Run(dtype, rule, max_gradient_norm=limit, loss_scale=1024 * bool(limit), growth_interval=2)
        matrix, bias, scale, gain, _ = own.first
        groups = [
            {"params": [value], "weight_decay": decay} for value, (_, decay, _) in zip(own.first, WEIGHTS)
        ]
        theirs = their_rule(groups)
        for step in range(6):
            planned = counters().plans
            own.step(step)
            assert step < 2 or counters().plans == planned
            ((batch(step).to(dtype) @ matrix + bias).tanh() * gain * scale).sum().backward()
            if limit:
                norm = torch.nn.utils.clip_grad_norm_(own.first, limit)
                assert math.isclose(own.info().gradient_norm, norm, rel_tol=tolerance)
            for group, (*_, factor) in zip(theirs.param_groups, WEIGHTS):
                group["lr"] = rate(step) * factor
            theirs.step()
            theirs.zero_grad()
        for weight, expected in zip(own.weights, own.first):
            expect(f"{rule} in {dtype}, clipped to {limit}", weight, expected, tolerance)
        assert (own.info().steps, own.info().loss_scale) == (6, 8192 if limit else 1)


def master_weights_keep_small_updates():
    for dtype in torch.bfloat16, torch.float16:
        weight = from_torch(torch.ones(2, dtype=dtype, requires_grad=True), LASTING)
        optimizer = create("optimizer_create_sgd", CONTEXT, 0.0, False, None)
        call("optimizer_add", optimizer, b"w", weight, 0.0, 1.0)
        for step in range(256):
            if step == 128:
                run("tensor_assign", op("detach", op("slice", weight, 0, 1, 2, 1)), from_torch(0.5))
            run("optimizer_backward", optimizer, weight)
            run("optimizer_step", optimizer, 2.0**-14)
            reset()
        assert to_torch(weight).tolist() == [1 - 2**-6, 0.5 - 2**-7]


def bf16_state_is_rounded_once_a_step():
    torch.manual_seed(5)
    expected, gradients = random(torch.bfloat16, 300).detach(), random(torch.bfloat16, 4, 300).detach()
    weight = from_torch(expected.clone().requires_grad_(), LASTING)
    options = binding.struct("gpurdma_optimizer_options", bf16_state=1)
    optimizer = create("optimizer_create_adamw", CONTEXT, 0.8, 0.9, 1e-3, options)
    call("optimizer_add", optimizer, b"w", weight, 0.0, 1.0)
    mean = square = torch.zeros(300)
    for step, gradient in enumerate(gradients, 1):
        run("optimizer_backward", optimizer, op("mul", weight, from_torch(gradient)))
        run("optimizer_step", optimizer, 0.25)
        reset()
        mean = 0.8 * mean.double() + 0.2 * gradient.double()
        square = 0.9 * square.double() + 0.1 * gradient.double() ** 2
        change = 0.25 * mean / (1 - 0.8**step) / ((square / (1 - 0.9**step)).sqrt() + 1e-3)
        expected, mean, square = (value.bfloat16() for value in (expected - change, mean, square))
    # Arithmetic in f32 can fall on the other side of a tie.
    assert (to_torch(weight) == expected).float().mean() > 0.9
    assert (to_torch(weight) - expected).abs().max() <= 2**-5
    sizes = [Run(dtype, bf16_state=1).info().state_bytes for dtype in (torch.bfloat16, torch.float16)]
    assert sizes == [size * sum(math.prod(shape) for shape, *_ in WEIGHTS) for size in (4, 12)]


def overflow_skips_a_step():
    own = Run(torch.float16, loss_scale=4)
    own.step(0)
    before = safetensors.torch.load(own.saved())
    own.step(1, factor=1e5)
    after, info = safetensors.torch.load(own.saved()), own.info()
    changed = {name.removeprefix("optimizer.") for name in before if not before[name].equal(after[name])}
    assert changed == {"loss_scale", "skipped", "streak"}, changed
    assert (info.steps, info.skipped_steps, info.loss_scale) == (2, 1, 2)
    assert info.state_bytes == 3 * 4 * sum(math.prod(shape) for shape, *_ in WEIGHTS)


def resuming_repeats_the_bits():
    for dtype in torch.float32, torch.bfloat16:
        whole, resumed = (Run(dtype, max_gradient_norm=1, loss_scale=16, growth_interval=2) for _ in range(2))
        for step in range(7):
            if step == 3:
                resumed.load(whole.saved())
            whole.step(step)
            if step >= 3:
                resumed.step(resumed.info().steps)
        assert whole.saved() == resumed.saved()


def each_weight_counts_its_own_updates():
    # The steps in which each gets a gradient. The last is frozen until its first.
    uses = [range(9), [0, 1, 4, 5, 8], range(3, 9), [5, 6, 8]]

    def start():
        weights = [from_torch(torch.ones(2, requires_grad=use is not uses[-1]), LASTING) for use in uses]
        optimizer = create("optimizer_create_adamw", CONTEXT, *ADAMW[1:], None)
        for number, weight in enumerate(weights):
            call("optimizer_add", optimizer, f"w{number}".encode(), weight, 0.1, 1.0)
        return weights, optimizer

    (weights, optimizer), expected = start(), [torch.ones(2, requires_grad=True) for _ in uses]
    theirs = RULES[ADAMW](expected, lr=0.1, weight_decay=0.1)
    for step in range(9):
        if step in (4, 7):
            with tempfile.NamedTemporaryFile() as file:
                call("optimizer_save", optimizer, file.name.encode(), None)
                archive, (weights, optimizer) = create("archive_open", file.name.encode()), start()
                call("optimizer_load", optimizer, archive)
                call("archive_destroy", archive)
        for weight, their_weight, use in zip(weights, expected, uses):
            if step in use:
                run("tensor_set_requires_grad", weight, True)
                run("optimizer_backward", optimizer, op("exp", weight))
                their_weight.exp().sum().backward()
        reset()
        run("optimizer_step", optimizer, 0.1)
        theirs.step()
        theirs.zero_grad()
    for use, weight, their_weight in zip(uses, weights, expected):
        expect(f"a weight that is used in the steps {use}", weight, their_weight, 1e-5)


def only_writing_a_gradient_counts():
    own = Run(torch.float32)
    unused, first = own.weights[-1], own.first[-1]
    assert not to_torch(op("grad", unused)).any()
    own.step(0)
    assert to_torch(unused).equal(first)
    run("tensor_assign", op("grad", unused), from_torch(0.0))
    own.step(0)
    expect("a decayed weight", unused, first * (1 - 0.1 * rate(0)), 1e-6)


def extreme_gradients_leave_the_weights_finite():
    weight = from_torch(torch.ones(4, requires_grad=True), LASTING)
    options = binding.struct("gpurdma_optimizer_options", max_gradient_norm=1, loss_scale=1)
    optimizer = create("optimizer_create_sgd", CONTEXT, 0.0, False, options)
    call("optimizer_add", optimizer, b"w", weight, 0.0, 1.0)
    for slope in 1e30, *[math.nan] * 160, 0.25:
        run("optimizer_backward", optimizer, op("mul", weight, from_torch(slope)))
        run("optimizer_step", optimizer, 1.0)
        reset()
    expect("weights after two updates", weight, torch.full((4,), 0.25), 1e-6)


def fails(message, work, *arguments):
    try:
        work(*arguments)
    except LibraryError as error:
        assert message in str(error), error
        return reset()
    raise AssertionError(f"nothing failed with {message!r}")


def errors_change_nothing():
    own = Run(torch.float32)
    earlier = safetensors.torch.load(own.saved())
    own.step(0)
    before = own.saved()
    for message, contents in {
        'no tensor "optimizer.exp_avg.w4"': {k: v for k, v in earlier.items() if k != "optimizer.exp_avg.w4"},
        '"w5", which has not been added': earlier | {"w5": torch.ones(4)},
        "is F32 [4], which does not match": earlier | {"w4": torch.ones(4)},
        "is F64 [3], which does not match": earlier | {"w4": earlier["w4"].double()},
    }.items():
        fails(message, own.load, safetensors.torch.save(contents))
    fails("learning rate is NaN", run, "optimizer_step", own.handle, math.nan)
    add = partial(call, "optimizer_add", own.handle)
    fails('"w0" is taken', add, b"w0", from_torch(torch.ones(1)), 0.0, 1.0)
    fails('already, as "w1"', add, b"again", own.weights[1], 0.0, 1.0)
    fails('already, as "w1"', add, b"part", op("slice", op("detach", own.weights[1]), 0, 1, 6, 2), 0.0, 1.0)
    fails("has a history", add, b"result", op("exp", own.weights[1]), 0.0, 1.0)
    fails("beta 1 is not", create, "optimizer_create_adamw", CONTEXT, 0.9, 1.0, 1e-8, None)
    assert own.saved() == before
    matrix = from_torch(torch.ones(3, 2))
    for column in 0, 1:
        add(f"column {column}".encode(), op("slice", matrix, 1, column, column + 1, 1), 0.0, 1.0)


def loading_drops_the_gradients():
    own, unharmed = Run(torch.float32), Run(torch.float32)
    before = own.saved()
    own.backward(0, math.nan)
    own.load(before)
    own.step(0), unharmed.step(0)
    assert own.saved() == unharmed.saved()


def lack_of_memory_changes_nothing():
    for options in {}, {"max_gradient_norm": 1, "loss_scale": 8}:
        own, unharmed = Run(torch.float32, **options), Run(torch.float32, **options)
        before = own.saved()
        for spared in itertools.count():
            own.backward(0)
            call("fault_inject", binding.constant("FAULT_ALLOCATION"), spared, None)
            try:
                run("optimizer_step", own.handle, rate(0))
                break
            except LibraryError as error:
                assert "injected fault" in str(error), error
                reset()
                assert own.saved() == before, spared
        call("fault_inject", 0, 0, None)
        unharmed.step(0)
        # Both the gradients and the update need memory.
        assert spared >= 2 and own.saved() == unharmed.saved()


SECTIONS = [
    partial(follows_pytorch, torch.float64, 1e-10),
    partial(follows_pytorch, torch.float32, 2e-5),
    master_weights_keep_small_updates,
    bf16_state_is_rounded_once_a_step,
    overflow_skips_a_step,
    resuming_repeats_the_bits,
    each_weight_counts_its_own_updates,
    only_writing_a_gradient_counts,
    extreme_gradients_leave_the_weights_finite,
    errors_change_nothing,
    loading_drops_the_gradients,
    lack_of_memory_changes_nothing,
]
