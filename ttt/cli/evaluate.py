"""`ttt eval`: the benchmarks."""

import sys
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer

import ttt
from ttt.cli import models
from ttt.cli.locomo import locomo
from ttt.cli.memory import DEFAULT_MODEL
from ttt.cli.output import Json, note, print_json, print_table, printable, say
from ttt.cli.perplexity import perplexity
from ttt.cli.ruler import ruler
from ttt.errors import ConfigError
from ttt.evaluation.plots import plot_recall, require_plottable
from ttt.evaluation.tasks.facts import MAX_FACTS
from ttt.extras import require_extra

ARMS = ("none", "records", "merged", "bm25", "prompt")

app = typer.Typer(no_args_is_help=True, help="Run a benchmark.")
app.command()(ruler)
app.command()(perplexity)
app.command()(locomo)


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True}, add_help_option=False)
def lm_eval(context: typer.Context) -> None:
    """lm-eval's own command line, with `--model ttt` registered."""
    require_extra("lm_eval", "lm-eval", "This command")
    from lm_eval.__main__ import cli_evaluate

    import_module("ttt.evaluation.lm_eval_model")
    own, sys.argv = sys.argv, ["ttt eval lm-eval", *context.args]
    try:
        cli_evaluate()
    finally:
        sys.argv = own


@app.command()
def recall(
    model: models.Model = DEFAULT_MODEL,
    counts: Annotated[str, typer.Option(help="How many facts to store.")] = "16,64,256,1024,4096",
    arms: Annotated[str, typer.Option(help="What to compare.")] = ",".join(ARMS),
    samples: Annotated[int, typer.Option(min=1, help="Facts to ask about at each count.")] = 48,
    rival_samples: Annotated[int, typer.Option(min=1, help="How many of those the last three arms get.")] = 16,
    seed: Annotated[int, typer.Option(help="Chooses the facts and the sample.")] = 2,
    plot: Annotated[Path | None, typer.Option(help="Save a chart of recall against the count here.")] = None,
    device: models.Device = "auto",
    dtype: models.Dtype = models.Precision.auto,
    attention: models.Attention = "auto",
    json: Json = False,
) -> None:
    """Recall of made-up facts: no memory, records, one merged Δ, BM25, and everything in the prompt."""
    chosen, sizes = list(dict.fromkeys(arms.replace(",", " ").split())), models.parse_numbers("--counts", counts)
    if not chosen or set(chosen) - set(ARMS):
        raise ConfigError(f"--arms must be among {', '.join(ARMS)}; got {arms!r}.")
    if not sizes or not all(1 <= size <= MAX_FACTS for size in sizes):
        raise ConfigError(f"--counts must be from 1 to {MAX_FACTS}; got {counts!r}.")
    if "bm25" in chosen:
        require_extra("bm25s", "eval", "The bm25 arm")
    if plot is not None:
        require_plottable(plot)

    from ttt.evaluation.tasks.recall import evaluate

    models.quieten()
    loaded = models.load_patched(model, models.settings_for(model), models.placement(device, dtype, attention))
    options = {"samples": samples, "rival_samples": rival_samples, "seed": seed}
    rows = evaluate(loaded, ttt.load_tokenizer(model), sizes, chosen, **options, report=note)
    if json:
        print_json({"model": model, **options, "rows": rows})
    else:
        _print(rows, chosen)
    if plot is not None:
        plot_recall(rows, printable(Path(model).name), plot)
        note(f"Saved the plot to {plot}.")


def _print(rows: list[dict[str, Any]], arms: list[str]) -> None:
    cells = {(r["facts"], r["form"], r["group"], r["arm"]): f"{r['correct']}/{r['samples']}" for r in rows}
    lines = sorted({key[:3] for key in cells})
    table = [[*map(str, line), *(cells.get((*line, arm), "-") for arm in arms)] for line in lines]
    print_table(["facts", "prompt", "group", *arms], table, text_columns=3)
    say("Correct / asked. For `unrelated` and `stranger`, correct means no Δ. A dash: not asked, or too long to read.")
