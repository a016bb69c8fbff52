"""The paper's figure in small: held-out loss against context length, for models trained from scratch on two seeds.

python train/tiny_text.py [key=value ...]

It trains each recipe, or resumes it, with these overrides. It prints a table, and saves tiny-text.png.
"""

import logging
import sys
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import ttt
from ttt.cli.output import print_table
from ttt.evaluation.plots import COLOURS, new_figure, save_figure
from ttt.io.text import read_text
from ttt.training import read_recipe, train

CONFIGS = Path(__file__).parents[1] / "configs"
RECIPES = {"learned": "tiny-text", "baseline": "tiny-text-baseline", "ntp": "tiny-text-ntp"}
SEEDS, CONTEXTS, BLOCK, BLOCKS = (0, 1), (64, 128, 256, 512, 896), 128, 128


@torch.no_grad()
def curve(model: Any, ids: Tensor) -> list[float]:
    """The mean loss on the same blocks, spread over the text, after each length of context."""
    starts = torch.linspace(max(CONTEXTS), len(ids) - BLOCK, BLOCKS).long().tolist()

    def loss(row: Tensor) -> float:
        logits = model(row[None, :-1].to(model.device), use_cache=False, logits_to_keep=BLOCK).logits[0]
        return F.cross_entropy(logits.cpu(), row[-BLOCK:]).item()

    return [sum(loss(ids[start - context : start + BLOCK]) for start in starts) / BLOCKS for context in CONTEXTS]


def main(overrides: list[str]) -> None:
    curves: dict[tuple[str, int], list[float]] = {}
    for name, file in RECIPES.items():
        for seed in SEEDS:
            recipe = read_recipe(CONFIGS / f"{file}.yaml", [*overrides, f"seed={seed}", "resume=true"])
            model = ttt.load(checkpoint := train(recipe)["checkpoint"])
            ids = ttt.encode(ttt.load_tokenizer(checkpoint), read_text(Path(recipe.data.held_out[0].name), None))
            curves[name, seed] = curve(model, ids)
            if ttt.is_patched(model):
                curves[f"{name}, write off", seed] = curve(ttt.unpatch(model), ids)

    rows = [[name, str(seed), *(f"{loss:.4f}" for loss in losses)] for (name, seed), losses in sorted(curves.items())]
    print_table(["model", "seed", *(f"{context:,}" for context in CONTEXTS)], rows)
    axes = (figure := new_figure(4.5)).subplots()
    for (name, seed), losses in curves.items():
        colour, style = COLOURS[list(RECIPES).index(name.partition(",")[0])], ".--" if "," in name else ".-"
        axes.plot(CONTEXTS, losses, style, color=colour, label=None if seed else name)
    axes.set(xscale="log", xlabel="context before the block (tokens)", ylabel="held-out loss (nats per token)")
    axes.set_xticks(CONTEXTS, map(str, CONTEXTS))
    axes.minorticks_off()
    figure.legend(loc="outside right center", frameon=False)
    save_figure(figure, "From scratch with a sliding window, one line for each seed", Path("tiny-text.png"))


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("ttt").setLevel(logging.INFO)
    main(sys.argv[1:])
