"""Fetches a GPT-2 and tokenises a text for gpt2.cpp. Prints the path of the weights."""

import argparse
import itertools
import json
import shutil
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import save_file
from tokenizers import Tokenizer

# What transformers needs beside the trained weights.
SETTINGS = ["config.json", "tokenizer.json"]
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
# The network that gpt2.cpp implements. Each of these is also what transformers assumes if it is left out.
IMPLEMENTED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
    "head size": 64,
}


def read_config(folder: Path) -> dict[str, object]:
    config = json.loads((folder / "config.json").read_bytes())
    return {**config, "head size": config.get("n_embd", 768) // config.get("n_head", 12)}


def check_model(folder: Path, out: Path) -> None:
    config = read_config(folder)
    for name, value in IMPLEMENTED.items():
        if config.get(name, value) != value:
            raise ValueError(f"its {name} is {config[name]}, but the example implements only {value}")
    is_resumed = (out / "checkpoint.safetensors").exists() and (out / "config.json").exists()
    if is_resumed and read_config(out) != config:
        raise ValueError(f"{out} holds a run of another model; give the same --model, or another --out")


def read_text(file: Path) -> str:
    try:
        if "\0" not in (text := file.read_text("utf-8-sig")):
            return text
    except UnicodeDecodeError:
        pass
    raise ValueError("it is not text in UTF-8; save it again with that encoding")


def spellings(tokenizer: Tokenizer) -> list[bytes]:
    """Each token's bytes. The vocabulary writes a byte that does not print as a character from 256 on."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in printable]
    byte_of = {chr(byte): byte for byte in printable} | {chr(256 + n): byte for n, byte in enumerate(others)}
    words = map(tokenizer.id_to_token, range(tokenizer.get_vocab_size()))
    return [
        b"".join(bytes([byte_of[c]]) if c in byte_of else c.encode() for c in word or "") for word in words
    ]


def prepare(model: str, text: str, out: Path) -> Path:
    files = [*SETTINGS, WEIGHTS, INDEX, "model-*.safetensors"]
    folder = Path(model if Path(model).is_dir() else snapshot_download(model, allow_patterns=files))
    check_model(folder, out)
    out.mkdir(parents=True, exist_ok=True)
    for name in SETTINGS:
        shutil.copyfile(folder / name, out / name)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    words = spellings(tokenizer)
    arrays: dict[str, np.ndarray] = {
        "tokens": np.array(tokenizer.encode(text).ids, np.int64),
        "starts": np.array([0, *itertools.accumulate(map(len, words))], np.int64),
        "bytes": np.frombuffer(b"".join(words), np.uint8),
    }
    save_file(arrays, out / "tokens.safetensors")
    return folder / (INDEX if (folder / INDEX).exists() else WEIGHTS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name on Hugging Face, or a folder")
    parser.add_argument("text", type=Path, help="a file in UTF-8")
    parser.add_argument("out", type=Path, help="the folder for tokens.safetensors and the model's settings")
    options = parser.parse_args()
    try:
        print(prepare(options.model, read_text(options.text), options.out))
    except (OSError, ValueError) as cause:
        sys.exit(f"cannot prepare {options.text} for {options.model}: {cause}")


if __name__ == "__main__":
    main()
