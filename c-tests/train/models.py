"""usage: models.py CHECK [RANKS GPT2]

Whole models against PyTorch. `gpt2` and `distilgpt2` run examples-c/gpt2.cpp. `distilgpt2` and `resnet18` use
published weights, and are skipped without the download. `gpt2` and `narrow_resnet` use random ones.
"""

import json
import math
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.nn.functional as nn
from safetensors.torch import load_file, save_file

STEPS, BATCH, LENGTH, RATE = 4, 5, 24, 1e-3
torch.manual_seed(0)


def downloaded(model, *files):
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(model, allow_patterns=["model.safetensors", *files]))
    except OSError as cause:
        print(f"skipped: cannot download {model}: {cause}")
        sys.exit(77)


def gpt2_logits(w, tokens):
    def norm(x, name):
        return nn.layer_norm(x, x.shape[-1:], w[f"{name}.weight"], w[f"{name}.bias"])

    def dense(x, name):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    x = w["wte.weight"][tokens] + w["wpe.weight"][:LENGTH]
    for h in (f"h.{layer}" for layer in range(len(w) // 12)):
        heads = (
            dense(norm(x, f"{h}.ln_1"), f"{h}.attn.c_attn").unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        )
        mixed = nn.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
        x = x + dense(mixed, f"{h}.attn.c_proj")
        x = x + dense(
            nn.gelu(dense(norm(x, f"{h}.ln_2"), f"{h}.mlp.c_fc"), approximate="tanh"), f"{h}.mlp.c_proj"
        )
    return norm(x, "ln_f") @ w["wte.weight"].T


def loss_at(step, logits, text):
    run = text[(torch.arange(BATCH * LENGTH + 1) + step * BATCH * LENGTH) % len(text)]
    return nn.cross_entropy(logits(run[:-1].view(BATCH, LENGTH)).flatten(0, 1), run[1:])


def reference_losses(logits, weights, text):
    """Those of all steps, and of one more."""
    groups = [{"params": [own], "weight_decay": 0.01 * (own.dim() > 1)} for own in weights]
    optimizer, losses = torch.optim.AdamW(groups), []
    for step in range(STEPS):
        losses.append(loss_at(step, logits, text))
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(weights, 1)
        for group in optimizer.param_groups:
            group["lr"] = RATE * (step + 1) / 10
        optimizer.step()
        optimizer.zero_grad()
    return [loss.item() for loss in (*losses, loss_at(STEPS, logits, text))]


def fine_tune(weights, work, out, ranks=1, status=0, **flags):
    flags = {"steps": STEPS, "batch": BATCH, "length": LENGTH, "rate": RATE, "log": 1, "sample": 0} | flags
    flags |= {"weights": weights, "tokens": work / "tokens.safetensors", "out": work / out}
    command = [
        sys.argv[2],
        str(ranks),
        sys.argv[3],
        *(word for k, v in flags.items() for word in (f"--{k}", str(v))),
    ]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    print(done.stdout, done.stderr)
    assert done.returncode == status
    return done.stderr if status else done.stdout


def check_losses(output, expected, tolerance=1e-4):
    actual = [float(loss) for loss in re.findall(r"loss (\S+),", output)]
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=0)


def random_gpt2(work):
    """Writes the weights and a text. Gives the file, the text and PyTorch's losses."""
    shapes = {"wte.weight": (256, 128), "wpe.weight": (32, 128), "ln_f.weight": (128,), "ln_f.bias": (128,)}
    parts = {"ln_1": (128,), "attn.c_attn": (128, 384), "attn.c_proj": (128, 128), "ln_2": (128,)}
    for name, shape in (parts | {"mlp.c_fc": (128, 512), "mlp.c_proj": (512, 128)}).items():
        for h in "h.0", "h.1":
            shapes |= {f"{h}.{name}.weight": shape, f"{h}.{name}.bias": shape[-1:]}
    w = {name: torch.randn(shape) * 0.1 + bool(re.search(r"ln_.\.w", name)) for name, shape in shapes.items()}
    file, text = work / "published.safetensors", torch.tensor(list(__doc__.encode()))
    save_file(w, file)
    vocabulary = {"starts": torch.arange(257), "bytes": torch.arange(256).byte()}
    save_file({"tokens": text, **vocabulary}, work / "tokens.safetensors")
    weights = [own.requires_grad_() for own in w.values()]
    return file, text, reference_losses(lambda tokens: gpt2_logits(w, tokens), weights, text)


def gpt2_on_four_ranks(work):
    file, _, (*expected, _) = random_gpt2(work)
    for shard in 0, 1:
        check_losses(fine_tune(file, work, f"shard-{shard}", ranks=4, shard=shard), expected)


def gpt2(work):
    file, text, (*expected, last) = random_gpt2(work)
    whole = fine_tune(file, work, "whole", sample=LENGTH)
    check_losses(whole, expected)
    assert __doc__[:8] in whole
    saved = load_file(work / "whole/model.safetensors")
    assert math.isclose(loss_at(STEPS, lambda tokens: gpt2_logits(saved, tokens), text), last, rel_tol=1e-4)
    check_losses(fine_tune(file, work, "ranks", ranks=2), expected)
    check_losses(fine_tune(file, work, "half", dtype="bf16"), expected, 1e-2)
    check_losses(fine_tune(file, work, "resumed", steps=2) + fine_tune(file, work, "resumed"), expected)
    assert len({(work / out / "checkpoint.safetensors").read_bytes() for out in ("whole", "resumed")}) == 1

    assert "--length takes a number from 1 to 32" in fine_tune(file, work, "bad", status=1, length=33)
    assert "--batch takes a whole number" in fine_tune(file, work, "bad", status=1, batch=2.5)
    save_file({name: own for name, own in saved.items() if not name.startswith("h.1.")}, file)
    assert "has not been added" in fine_tune(file, work, "whole", status=1, steps=STEPS + 1)
    del saved["h.1.mlp.c_fc.bias"]
    save_file(saved, file)
    assert 'no tensor "h.1.mlp.c_fc.bias"' in fine_tune(file, work, "bad", status=1)


def check_preparation_refuses(folder, work):
    """`work` holds a finished run of the model in `folder`."""
    from gpt2_prepare import prepare, read_text

    def refusal(action, *arguments):
        try:
            action(*arguments)
        except ValueError as cause:
            return str(cause)
        return ""

    config, other = (folder / "config.json").read_text(), work / "other"
    other.mkdir()
    for words, change in {
        "head size is 32": {"n_head": 24},
        "tie_word_embeddings is False": {"tie_word_embeddings": False},
        "a run of another model": {"n_layer": 2},
    }.items():
        (other / "config.json").write_text(json.dumps(json.loads(config) | change))
        assert words in refusal(prepare, str(other), "text", work)
    assert (work / "config.json").read_text() == config
    (other / "text").write_text("crème\r\n", "utf-8-sig")
    assert read_text(other / "text") == "crème\n"
    for encoding in "utf-16", "utf-16-le", "cp1252":
        (other / "text").write_text("crème", encoding)
        assert "not text in UTF-8" in refusal(read_text, other / "text")


def distilgpt2(work):
    from gpt2_prepare import SETTINGS, prepare
    from transformers import GPT2LMHeadModel

    folder, words = downloaded("distilbert/distilgpt2", *SETTINGS), "Crème brûlée ≠ flan. " + __doc__
    weights = prepare(str(folder), words, work)
    text, model = (
        load_file(work / "tokens.safetensors")["tokens"],
        GPT2LMHeadModel.from_pretrained(folder).eval(),
    )
    *expected, last = reference_losses(lambda tokens: model(tokens).logits, list(model.parameters()), text)
    output = fine_tune(weights, work, ".", ranks=2, sample=8)
    check_losses(output, expected)
    assert words[:12] in output
    check_preparation_refuses(folder, work)
    model, report = GPT2LMHeadModel.from_pretrained(work, output_loading_info=True)
    assert not any(report.values()), report
    assert math.isclose(
        loss_at(STEPS, lambda tokens: model.eval()(tokens).logits, text).item(), last, rel_tol=1e-4
    )


def resnet_logits(w, x, ops):
    def unit(x, filters, norm, stride):
        state = [w[f"{norm}.{part}"] for part in ("weight", "bias", "running_mean", "running_var")]
        return ops.norm(
            ops.convolve(x, w[f"{filters}.weight"], stride, ops.sizes[f"{filters}.weight"] // 2), *state
        )

    x = ops.pool(ops.relu(unit(x, "conv1", "bn1", 2)))
    for block in (f"layer{stage}.{number}" for stage in range(1, 5) for number in range(2)):
        shrinks = f"{block}.downsample.0.weight" in w
        inner = ops.relu(unit(x, f"{block}.conv1", f"{block}.bn1", 1 + shrinks))
        shortcut = unit(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if shrinks else x
        x = ops.relu(ops.add(unit(inner, f"{block}.conv2", f"{block}.bn2", 1), shortcut))
    return ops.classify(x, w["fc.weight"], w["fc.bias"])


def check_resnet(published):
    from spatial import convolution, pooling
    from tensors import differentiate, from_torch, op, reset, to_torch

    published = {name: own for name, own in published.items() if own.is_floating_point()}
    sizes, trained = (
        {k: own.shape[-1] for k, own in published.items()},
        [k for k in published if "running" not in k],
    )
    images, labels = torch.randn(3, 3, 96, 80), torch.tensor([1, 7, 4])
    # An activation within rounding of 0 can switch a gradient on or off, so only f64 can be held to a tight bound.
    for training, layout, dtype, bounds in [
        (False, None, torch.float32, (1e-4, 2e-2)),
        (True, "CHANNELS_LAST", torch.float32, (1e-4, 2e-2)),
        (True, None, torch.float64, (1e-10, 1e-10)),
    ]:
        w = {
            name: own.to(dtype, copy=True).requires_grad_(name in trained) for name, own in published.items()
        }
        handles, axis = {name: from_torch(own) for name, own in w.items()}, 3 if layout else 1
        theirs = SimpleNamespace(
            sizes=sizes,
            convolve=lambda x, filters, *settings: nn.conv2d(x, filters, None, *settings),
            norm=lambda x, scale, bias, *running: nn.batch_norm(x, *running, scale, bias, training),
            pool=lambda x: nn.max_pool2d(x, 3, 2, 1),
            classify=lambda x, *rest: nn.linear(x.mean((2, 3)), *rest),
            relu=torch.relu,
            add=torch.add,
        )
        ours = SimpleNamespace(
            sizes=sizes,
            convolve=lambda x, filters, stride, padding: convolution(layout, stride=stride, padding=padding)(
                x, filters
            ),
            norm=lambda x, *state: op("batch_norm", x, axis, *state, training, 0.1, 1e-5),
            pool=pooling("max_pool", [3, 3], layout, stride=2, padding=1),
            classify=lambda x, matrix, bias: op(
                "add",
                op("einsum", b"ni,oi", [op("mean", x, [1, 2] if layout else [2, 3], False), matrix]),
                bias,
            ),
            relu=lambda x: op("relu", x),
            add=lambda x, y: op("add", x, y),
        )
        expected = resnet_logits(w, images.to(dtype), theirs)
        actual = resnet_logits(handles, from_torch(images.to(dtype).movedim(1, axis)), ours)
        nn.cross_entropy(expected, labels).backward()
        loss = op("cross_entropy", actual, 1, from_torch(labels), -100, True)
        gradients = differentiate(loss, None, [handles[name] for name in trained])
        checks = [("logits", actual, expected, bounds[0])]
        checks += [(name, handles[name], w[name], bounds[0]) for name in w if name not in trained]
        checks += [(name, own, w[name].grad, bounds[1]) for name, own in zip(trained, gradients)]
        errors = {
            name: ((to_torch(own) - right).norm() / right.norm()).item() / bound
            for name, own, right, bound in checks
        }
        print(f"{training=} {layout} {dtype}: the worst error is {max(errors.values()):.2g} of its bound")
        assert all(error < 1 for error in errors.values()), errors
        reset()


def resnet18(_):
    check_resnet(load_file(downloaded("timm/resnet18.a1_in1k") / "model.safetensors"))


def narrow_resnet(_):
    w = {"fc.weight": torch.randn(10, 32), "fc.bias": torch.randn(10)}

    def unit(filters, norm, inputs, outputs, size):
        w[f"{filters}.weight"] = torch.randn(outputs, inputs, size, size) / size / inputs**0.5
        for part, middle in ("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 1):
            w[f"{norm}.{part}"] = torch.randn(outputs) * 0.1 + middle

    unit("conv1", "bn1", 3, inputs := 4, 7)
    for block, outputs in (
        (f"layer{stage}.{number}", 2 << stage) for stage in range(1, 5) for number in range(2)
    ):
        unit(f"{block}.conv1", f"{block}.bn1", inputs, outputs, 3)
        unit(f"{block}.conv2", f"{block}.bn2", outputs, outputs, 3)
        if inputs != outputs:
            unit(f"{block}.downsample.0", f"{block}.downsample.1", inputs, outputs, 1)
        inputs = outputs
    check_resnet(w)


with tempfile.TemporaryDirectory() as folder:
    {check.__name__: check for check in (gpt2, gpt2_on_four_ranks, distilgpt2, narrow_resnet, resnet18)}[
        sys.argv[1]
    ](Path(folder))
