"""A tiny base whose fast weights matter, text for it, and a recipe that trains it in a moment."""

import json
import random

import yaml
from safetensors.torch import load_file

from tests.helpers import CHUNK, byte_tokenizer
from ttt.training import read_recipe

LENGTH = 24


def save(model, folder):
    model.save_pretrained(folder)
    byte_tokenizer(adds_start=True).save_pretrained(folder)
    return folder


def documents(count=60, shortest=3, longest=40, letters="abcdefgh "):
    generator = random.Random(0)
    sizes = (generator.randint(shortest, longest) for _ in range(count))
    return ["".join(generator.choices(letters, k=size)).strip().ljust(size, letters[0]) for size in sizes]


def write_jsonl(path, texts, column="text"):
    path.write_text("".join(json.dumps({column: text}, ensure_ascii=False) + "\n" for text in texts), encoding="utf-8")
    return path


def write_recipe(folder, base):
    settings = {
        "mode": "continued",
        "model": {"base": str(base)},
        "fast_weights": {"layers": [0, 2], "chunk": CHUNK},
        "data": {"sources": [write_jsonl(folder / "text.jsonl", documents()).name], "length": LENGTH},
        "steps": 4,
        "batch_size": 4,
        "learning_rate": 2e-3,
        "warmup": 1,
        "log_every": 1,
        "save_every": 2,
        "device": "cpu",
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(settings))
    return folder / "recipe.yaml"


def recipe_for(path, output, *overrides):
    return read_recipe(path, [f"output_dir={output}", "data.held_out_rows=3", *overrides])


def weights(checkpoint):
    (path,) = checkpoint.glob("*.safetensors")
    return load_file(path)


def records(output, key="loss"):
    return [record for record in map(json.loads, (output / "log.jsonl").read_text().splitlines()) if key in record]
