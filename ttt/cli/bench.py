"""`ttt bench`."""

import gc
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

import ttt
from ttt.cli import jobs, models
from ttt.cli.output import Json, note, print_json, print_table, say
from ttt.cli.run import DEFAULT_MODEL

LEARNED = ("prefill", "decoding", "training-step", "training-memory")
PRETRAINED = ("stream", "remember", "ask", "batch", "history")
_QUICK_SCALE = 16


def bench(
    model: Annotated[str, typer.Option(help="The model for streams and sessions.")] = DEFAULT_MODEL,
    only: Annotated[str | None, typer.Option(help=f"Among {', '.join(LEARNED + PRETRAINED)}.")] = None,
    repeats: Annotated[int | None, typer.Option(min=1, max=100, help="Pairs of runs for each figure.")] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Sizes of a sixteenth, only to see that it runs.")] = False,
    device: models.Device = "auto",
    dtype: models.Dtype = models.Precision.auto,
    attention: models.Attention = "auto",
    json: Json = False,
) -> None:
    """What the fast weights cost, as ratios to the plain model. It takes about half an hour on two cores."""
    parts = list(LEARNED + PRETRAINED) if only is None else jobs.parse_names("--only", only, LEARNED + PRETRAINED)

    import torch

    from ttt.bench.learned import LearnedBench
    from ttt.bench.pretrained import PretrainedBench
    from ttt.evaluation.decoding import without_cudnn_attention
    from ttt.evaluation.provenance import machine

    models.quieten()
    place, scale = models.placement(device, dtype, attention), _QUICK_SCALE if quick else 1
    at, rows = torch.device(place["device_map"]), []
    if wanted := [part for part in PRETRAINED if part in parts]:
        lm, tokenizer = models.load_patched(model, models.settings_for(model), place), ttt.load_tokenizer(model)
        with tempfile.TemporaryDirectory() as folder, without_cudnn_attention():
            rows += _measure(PretrainedBench(lm, tokenizer, Path(folder), repeats, scale), wanted)
        del lm
        gc.collect()  # or it would count in the first peak
    learned = LearnedBench(at, getattr(torch, place["dtype"]), place["attn_implementation"], repeats, scale)
    rows = _measure(learned, [part for part in LEARNED if part in parts]) + rows
    environment = machine(at) | {"dtype": place["dtype"], "attention": place["attn_implementation"]}
    if json:
        print_json({"rows": rows, "model": model, "quick": quick, "environment": environment})
        return
    print_table(["what", "ratio", "spread", "target", "ours", "baseline"], [_line(row) for row in rows])
    for row in rows:
        say(f"{row['name']}: {row['method']}; {row['repeats']} pairs.")
    say(f"{environment['device']}, {place['dtype']}, {environment['threads']} threads.")


def _measure(suite: object, parts: list[str]) -> list[dict[str, Any]]:
    rows = []
    for part in parts:
        for row in getattr(suite, part.replace("-", "_"))():
            note(f"{row['name']}: {row['ratio']:.3f}×")
            rows.append(row)
    return rows


def _line(row: dict[str, Any]) -> list[str]:
    target = f"≤ {row['at_most']:g}" if "at_most" in row else f"≥ {row['at_least']:g}" if "at_least" in row else ""
    amounts = [
        (f"{row[key]:,.0f}" if row[key] >= 1000 else f"{row[key]:.3g}")
        + f" {row['unit']}"
        + (f", {row[peak] / 1e9:.1f} GB" if peak in row else "")
        for key, peak in (("ours", "peak_bytes"), ("baseline", "baseline_peak_bytes"))
    ]
    return [row["name"], f"{row['ratio']:.3f}", "{:.3f} to {:.3f}".format(*row["spread"]), target, *amounts]


COMMANDS = (bench,)
