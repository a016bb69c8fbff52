"""Run the arms on every sample that has no saved prediction."""

import gc
import logging
from collections.abc import Callable, Iterator, Sequence

import torch

from ttt.config import TTTConfig
from ttt.errors import ConfigError, is_out_of_memory
from ttt.evaluation.ledger import Ledger, Row
from ttt.evaluation.shards import Shard
from ttt.evaluation.tasks.ruler.arms import Arms, TooLongError
from ttt.evaluation.tasks.ruler.names import ARMS, RIDGE_ARMS
from ttt.evaluation.tasks.ruler.samples import Cell, Source, tokens_used
from ttt.evaluation.tasks.ruler.scoring import sample_score, without_reasoning
from ttt.evaluation.tasks.ruler.tasks import TASKS, Sample
from ttt.measuring import measured
from ttt.modeling.patching import config_of, device_of, patch, unpatch

KEY = ("task", "length", "index", "arm")

logger = logging.getLogger(__name__)


def run(
    source: Source,
    names: Sequence[str],
    arms: Arms,
    ledger: Ledger,
    shard: Shard,
    report: Callable[[str, int, int], None] = lambda step, done, total: None,
) -> None:
    """`report` gets the step, and this process's finished and total work, in tokens.

    On a trained checkpoint `ridge` runs last, as it replaces the model's fast weights. So does `window`,
    whose attention must span what that of `ridge` does, and so needs the same chunk.
    """
    last = [name for name in names if name in RIDGE_ARMS and config_of(arms.lm).rule != "ridge"]
    rounds = [list(_pending(source, group, ledger, shard)) for group in ([n for n in names if n not in last], last)]
    total, done = sum(cell.length * len(wanted) for work in rounds for cell, _, wanted in work), 0
    failed: set[tuple[Cell, str]] = set()
    for work in rounds:
        if work and work is rounds[1]:
            patch(unpatch(arms.lm), TTTConfig(rule="ridge"))
        for name in dict.fromkeys(name for _, _, wanted in work for name in wanted):
            arms.prepare(name)
        for cell, index, wanted in work:
            sample = source.sample(cell, index)
            _require_same_sample(ledger, cell, index, sample)
            facts = _described(cell, index, sample, tokens_used(arms.prompter, cell.task, sample))
            for name in wanted:
                report(f"{cell.task} at {cell.length:,}: {name}", done, total)
                if (cell, name) not in failed:
                    if (outcome := _attempt(arms, name, cell, sample)) is None:
                        failed.add((cell, name))
                    else:
                        ledger.add(facts | {"arm": name} | outcome)
                done += cell.length
    report("done", done, total)


def _pending(
    source: Source, names: Sequence[str], ledger: Ledger, shard: Shard
) -> Iterator[tuple[Cell, int, list[str]]]:
    """Shares depend on no saved row, as processes read those at different times."""
    samples = ((cell, index) for cell in source.cells for index in range(cell.samples))
    for number, (cell, index) in enumerate(samples):
        wanted = [name for name in names if (cell.task, cell.length, index, name) not in ledger.rows]
        if wanted and shard.owns(number):
            yield cell, index, wanted


def _require_same_sample(ledger: Ledger, cell: Cell, index: int, sample: Sample) -> None:
    saved = (ledger.rows.get((cell.task, cell.length, index, name)) for name in ARMS)
    if any(row["sample"] != sample.digest() for row in saved if row):
        raise ConfigError(
            f"Sample {index} of {cell.task} at {cell.length} is not the one that the saved predictions answer: "
            "its data or a library has changed. Use another --out."
        )


def _described(cell: Cell, index: int, sample: Sample, used: int) -> Row:
    return {
        "task": cell.task,
        "length": cell.length,
        "index": index,
        "sample": sample.digest(),
        "references": list(sample.outputs),
        "depth": sample.depth(),
        "over_length": used > cell.length,
    }


def _attempt(arms: Arms, name: str, cell: Cell, sample: Sample) -> Row | None:
    """An arm's prediction and score. None if memory ran out, which is not saved, so that a resumed job tries again."""
    prompter = arms.prompter
    try:
        with measured(device_of(arms.lm.model.norm)) as cost:
            reply = arms.answer(name, sample.query(), prompter.allowance(TASKS[cell.task].answer_tokens))
    except TooLongError:
        return {"score": None}
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
    else:
        prediction = prompter.text(reply.ids)
        said, cut_off = without_reasoning(prediction, opened=prompter.opens_reasoning)
        return {
            "prediction": prediction,
            "score": sample_score(cell.task, said, sample.outputs),
            "cut_off": cut_off,
            "prompt_tokens": reply.prompt_tokens,
            "seconds": round(cost.seconds, 3),
            "peak_bytes": cost.peak_bytes,
        }
    gc.collect()
    torch.cuda.empty_cache()
    logger.warning("%s ran out of memory on %s at %d. The other cells go on.", name, cell.task, cell.length)
    return None
