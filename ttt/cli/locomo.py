"""`ttt eval locomo`."""

import hashlib
from pathlib import Path
from typing import Annotated, Any

import typer

import ttt
from ttt.cli import jobs, models
from ttt.cli.memory import DEFAULT_MODEL
from ttt.cli.output import Json, print_json, print_table, say
from ttt.extras import require_extra

ARMS = ("none", "records", "bm25", "context")


def locomo(
    data: Annotated[Path, typer.Option(help="locomo10.json, from github.com/snap-research/locomo.")],
    model: models.Model = DEFAULT_MODEL,
    arms: Annotated[str, typer.Option(help="What to compare.")] = ",".join(ARMS),
    samples: Annotated[int | None, typer.Option(min=1, help="Questions a conversation.", show_default="all")] = None,
    conversations: Annotated[int | None, typer.Option(min=1, help="Only the first.", show_default="all")] = None,
    seed: Annotated[int, typer.Option(help="Chooses the questions.")] = 42,
    context_tokens: Annotated[int | None, typer.Option(min=256, help="A limit for the `context` arm.")] = None,
    out: jobs.Out = None,
    config: jobs.Config = None,
    chat: jobs.Chat = None,
    shortcuts: jobs.Shortcuts = True,
    device: models.Device = "auto",
    dtype: models.Dtype = models.Precision.auto,
    attention: models.Attention = "auto",
    json: Json = False,
) -> None:
    """Questions about long conversations: no memory, records, BM25, and as much context as fits."""
    chosen = jobs.parse_names("--arms", arms, ARMS)
    require_extra("snowballstemmer", "eval", "LoCoMo's F1")
    if "bm25" in chosen:
        require_extra("bm25s", "eval", "The bm25 arm")

    from ttt.evaluation.tasks.locomo_data import read_conversations

    talks = read_conversations(data)

    from ttt.evaluation import provenance, shards
    from ttt.evaluation.ledger import Ledger
    from ttt.evaluation.prompting import Prompter
    from ttt.evaluation.tasks import locomo
    from ttt.io.rows import save_results, write_csv

    models.quieten()
    fast, prompter = models.settings_for(model), Prompter(ttt.load_tokenizer(model), chat)
    settings: dict[str, Any] = {"benchmark": "locomo", "data": hashlib.sha256(ascii(talks).encode()).hexdigest()}
    settings |= {"seed": seed, "chat": prompter.chat, "context": context_tokens, "shortcuts": shortcuts}
    talks = talks[:conversations]
    asked = locomo.chosen(talks, samples, seed)

    with shards.joined(out) as shard, Ledger(out, locomo.KEY, shard.rank).opened() as ledger:
        ledger.require(settings)
        lm = jobs.load(model, fast, models.placement(shard.device(device), dtype, attention), None, chosen)
        ledger.require(
            settings := settings | provenance.identity(lm, prompter.tokenizer) | {"template": prompter.digest()}
        )
        with jobs.progress(shard.rank == 0) as report:
            reader = locomo.Reader(lm, prompter, context_tokens, shortcuts)
            locomo.run(reader, talks, asked, chosen, ledger, shard, report)
        if not shard.gather(ledger):
            return

    made = [ledger.rows[number, index, arm] for number, own in enumerate(asked) for index in own for arm in chosen]
    rows = locomo.summarise(made, chosen)
    results = {"model": model, "rows": rows, "settings": settings, "environment": provenance.environment(lm)}
    if out is not None:
        save_results(results, out)
        write_csv(out / "predictions.csv", made, text_columns=("question", "answer", "prediction"))
    if json:
        print_json(results)
        return
    cells = {
        (r["category"], r["arm"]): f"{r['f1']:.1f}" + (f" ± {r['margin']:.1f}" if r["margin"] else "") for r in rows
    }
    counts = {row["category"]: row["samples"] for row in rows}
    say("Token F1, with its 95% interval")
    lines = [[name, str(count), *(cells[name, arm] for arm in chosen)] for name, count in counts.items()]
    print_table(["category", "questions", *chosen], lines)
    say("Adversarial questions have no answer: theirs is the share that says so, and `all` leaves them out.")
