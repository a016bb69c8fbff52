"""`ttt eval ruler`."""

import hashlib
from pathlib import Path
from typing import Annotated, Any

import typer

import ttt
from ttt.cli import jobs, models
from ttt.cli.output import Json, note, print_json, print_table, printable, say
from ttt.cli.run import DEFAULT_MODEL
from ttt.errors import ConfigError
from ttt.evaluation.tasks.ruler.names import ARMS
from ttt.evaluation.tasks.ruler.tasks import TASKS
from ttt.extras import require_extra

LENGTHS = "4k,8k,16k,32k,64k,128k"
_DEFAULT_ARMS = {"learned": "learned,learned-off", "ridge": "base,window,ridge,recall,recall-off,bm25"}


def ruler(
    model: models.Model = DEFAULT_MODEL,
    tasks: Annotated[str | None, typer.Option(help=f"Among {', '.join(TASKS)}.", show_default="all")] = None,
    lengths: Annotated[str | None, typer.Option(help="In tokens; K is 1,024.", show_default=LENGTHS)] = None,
    arms: Annotated[str | None, typer.Option(help=" ".join(f"{name}: {what}." for name, what in ARMS.items()))] = None,
    samples: Annotated[int, typer.Option(min=1, max=100_000, help="For each task and length.")] = 500,
    seed: Annotated[int, typer.Option(help="Chooses the samples.")] = 42,
    out: jobs.Out = None,
    config: jobs.Config = None,
    data: Annotated[Path | None, typer.Option(help="Score RULER's own JSON Lines: a file, or a folder.")] = None,
    essays: Annotated[Path | None, typer.Option(help="The essays' text, or `bundled` for the substitute.")] = None,
    squad: Annotated[Path | None, typer.Option(help="SQuAD 2.0's dev set, in place of the hub's.")] = None,
    hotpotqa: Annotated[Path | None, typer.Option(help="HotpotQA's distractor dev set, likewise.")] = None,
    chat: jobs.Chat = None,
    thinking: Annotated[int, typer.Option(min=0, help="Let Qwen3 reason, for up to this many more tokens.")] = 0,
    yarn: jobs.Yarn = None,
    window: jobs.Window = 256,
    learned_window: jobs.LearnedWindow = None,
    sentences: Annotated[int, typer.Option(min=1, help="How many `bm25` puts in the prompt.")] = 5,
    shortcuts: jobs.Shortcuts = True,
    wandb: Annotated[str | None, typer.Option(help="Also log the results to this wandb project.")] = None,
    device: models.Device = "auto",
    dtype: models.Dtype = models.Precision.auto,
    attention: models.Attention = "auto",
    json: Json = False,
) -> None:
    """RULER's 13 long-context tasks, with the write on and off. Shard it with torchrun or accelerate."""
    names = None if tasks in (None, "all") else jobs.parse_names("--tasks", tasks or "", TASKS)
    sizes = None if lengths is None else jobs.parse_lengths("--lengths", lengths)
    chosen = None if arms is None else jobs.parse_names("--arms", arms, ARMS)
    if wandb is not None:
        require_extra("wandb", "wandb", "--wandb")

    from ttt.evaluation import provenance, shards
    from ttt.evaluation.ledger import Ledger
    from ttt.evaluation.prompting import Prompter
    from ttt.evaluation.tasks.ruler import job, results, saving
    from ttt.evaluation.tasks.ruler.arms import Arms

    models.quieten()
    fast = models.settings_for(model)
    chosen = chosen or _DEFAULT_ARMS[fast.rule].split(",")
    jobs.require_trained(model, fast, chosen)
    if "bm25" in chosen:
        require_extra("bm25s", "eval", "The bm25 arm")
    prompter = Prompter(ttt.load_tokenizer(model), chat, thinking)
    paths = {"essays": essays, "squad": squad, "hotpotqa": hotpotqa}
    source, origins, digests = _source(data, names, sizes, samples, seed, paths, prompter)
    tuning: dict[str, Any] = {"window": window, "learned_window": learned_window, "sentences": sentences}
    settings: dict[str, Any] = {"benchmark": "ruler", "generated": data is None, "seed": seed, "chat": prompter.chat}
    settings |= {"thinking": thinking, "yarn": yarn, "shortcuts": shortcuts, **tuning, **digests}

    with shards.joined(out) as shard, Ledger(out, job.KEY, shard.rank).opened() as ledger:
        ledger.require(settings)
        lm = jobs.load(model, fast, models.placement(shard.device(device), dtype, attention), yarn, chosen)
        ledger.require(
            settings := settings | provenance.identity(lm, prompter.tokenizer) | {"template": prompter.digest()}
        )
        if out is None:
            note("Nothing is saved. With --out DIR, a stopped job resumes.")
        answerer = Arms(lm, prompter, shortcuts=shortcuts, **tuning)
        with jobs.progress(shard.rank == 0) as report:
            job.run(source, chosen, answerer, ledger, shard, report)
        if not shard.gather(ledger):
            return

    found = {"model": model, **results.summarise(ledger.rows, source.cells, chosen), "data": origins}
    found["shortcuts"] = {arm: skipped for arm in chosen if (skipped := answerer.shortcut(arm))}
    found |= {"settings": settings, "environment": provenance.environment(lm) | {"processes": shard.world}}
    if out is not None:
        made = [row for cell in source.cells for a in chosen for row in results.predictions_of(ledger.rows, cell, a)]
        saving.save(found, made, printable(Path(model).name), out)
        note(f"Saved the results to {out}.")
    if wandb is not None:
        saving.log_to_wandb(found, wandb, out)
    _print(found, json)


def _source(
    data: Path | None,
    tasks: list[str] | None,
    lengths: list[int] | None,
    samples: int,
    seed: int,
    paths: dict[str, Path | None],
    prompter: Any,
) -> tuple[Any, dict[str, str], dict[str, str]]:
    """The samples, where their texts came from, and those texts' digests."""
    from ttt.evaluation.tasks.ruler.corpora import load_corpus
    from ttt.evaluation.tasks.ruler.samples import Cell, FromFiles, Generated

    if data is not None:
        files = FromFiles(data, tasks, lengths, samples)
        if prompter.chat and any(prompter.is_templated(files.sample(cell, 0).input) for cell in files.cells):
            raise ConfigError(f"The samples in {str(data)!r} are in the chat template already. Add --no-chat.")
        return files, {"all tasks": f"RULER's own files, from {data.name}"}, files.digests
    require_extra("wonderwords", "eval", "Building RULER's samples")
    tasks, lengths = tasks or list(TASKS), lengths or jobs.parse_lengths("--lengths", LENGTHS)
    needed = {TASKS[task].corpus for task in tasks}
    # The essays come last: they cannot fail, and may wait for the network.
    corpora = {name: load_corpus(name, path) for name, path in reversed(paths.items()) if name in needed}
    cells = [Cell(task, length, samples) for length in lengths for task in tasks]
    digests = {name: hashlib.sha256(ascii((c.texts, c.questions)).encode()).hexdigest() for name, c in corpora.items()}
    return Generated(cells, corpora, prompter, seed), {name: c.source for name, c in corpora.items()}, digests


def _print(results: dict[str, Any], json: bool) -> None:
    from ttt.evaluation.tasks.ruler.tables import notes, tables

    if json:
        print_json(results)
    for table in () if json else tables(results):
        say(table.title)
        print_table(table.headers, table.rows, text_columns=table.text_columns)
    for line in notes(results):
        (note if json else say)(line)
