"""`ttt eval perplexity`."""

import hashlib
from pathlib import Path
from typing import Annotated

import typer

import ttt
from ttt.cli import jobs, models
from ttt.cli.output import Json, print_json, print_table, say
from ttt.cli.run import DEFAULT_MODEL
from ttt.io.text import read_text

ARMS = ("base", "window", "ridge", "learned", "learned-off")
_DEFAULT_ARMS = {"learned": ["learned-off", "learned"], "ridge": ["base", "window", "ridge"]}


def perplexity(
    files: Annotated[list[Path], typer.Argument(help="Long texts.")],
    model: models.Model = DEFAULT_MODEL,
    contexts: Annotated[str, typer.Option(help="Tokens before the block; K is 1,024.")] = "512,1k,2k,4k,7k",
    block: Annotated[int, typer.Option(min=1, help="Tokens to score. They follow the longest context.")] = 1024,
    arms: Annotated[str | None, typer.Option(help=f"Among {', '.join(ARMS)}, as in `ttt eval ruler`.")] = None,
    out: jobs.Out = None,
    config: jobs.Config = None,
    yarn: jobs.Yarn = None,
    window: jobs.Window = 256,
    learned_window: jobs.LearnedWindow = None,
    device: models.Device = "auto",
    dtype: models.Dtype = models.Precision.auto,
    attention: models.Attention = "auto",
    json: Json = False,
) -> None:
    """The loss on one fixed block of each text, as the context before it grows."""
    sizes = jobs.parse_lengths("--contexts", contexts)
    chosen = None if arms is None else jobs.parse_names("--arms", arms, ARMS)
    distinct = len({path.name for path in files}) == len(set(files))
    texts = {path.name if distinct else str(path): read_text(path) for path in files}

    from ttt.evaluation import provenance, shards
    from ttt.evaluation.ledger import Ledger
    from ttt.evaluation.tasks import perplexity
    from ttt.io.rows import save_results
    from ttt.tokens import start_ids

    models.quieten()
    fast, tokenizer = models.settings_for(model), ttt.load_tokenizer(model)
    jobs.require_trained(model, fast, chosen := chosen or _DEFAULT_ARMS[fast.rule])
    ids = {name: ttt.encode(tokenizer, text, sizes[-1] + block) for name, text in texts.items()}
    for name in ids:
        perplexity.require_long_enough(name, len(ids[name]), sizes, block)
    windows = {"window": window, "ridge": window, "learned": learned_window, "learned-off": learned_window}
    settings = {"benchmark": "perplexity", "block": block, "block_start": sizes[-1], "windows": windows, "yarn": yarn}
    settings |= {f"text {name}": hashlib.sha256(own.numpy().tobytes()).hexdigest() for name, own in ids.items()}

    with shards.joined(out) as shard, Ledger(out, perplexity.KEY, shard.rank).opened() as ledger:
        ledger.require(settings)
        lm = jobs.load(model, fast, models.placement(shard.device(device), dtype, attention), yarn, chosen)
        ledger.require(settings := settings | provenance.identity(lm, tokenizer))
        with jobs.progress(shard.rank == 0) as report:
            perplexity.run(lm, ids, start_ids(tokenizer), sizes, chosen, windows, block, ledger, shard, report)
        if not shard.gather(ledger):
            return

    rows = perplexity.summarise(ledger.rows, list(ids), sizes, chosen)
    results = {"model": model, "rows": rows, "settings": settings, "environment": provenance.environment(lm)}
    if out is not None:
        save_results(results, out)
    if json:
        print_json(results)
        return
    cells = {
        (row["context"], row["arm"]): "too long"
        if row["loss"] is None
        else f"{row['loss']:.4f} ({row['perplexity']:.2f})"
        for row in rows
    }
    say(f"Loss in nats (perplexity) on the same {block:,} tokens of each text; the mean of {len(ids)}")
    print_table(["context", *chosen], [[f"{size:,}", *(cells[size, arm] for arm in chosen)] for size in sizes])
