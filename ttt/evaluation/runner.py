"""What a task is, and the loop that gives its unfinished cases to each arm. This module imports no torch."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ttt.errors import ConfigError
from ttt.evaluation.arms import Arm
from ttt.evaluation.ledger import Ledger, Row

if TYPE_CHECKING:
    from ttt.evaluation.answering import Answerer
    from ttt.evaluation.shards import Shard

MAX_PREDICTIONS = 1_000_000  # every process holds all of a job's rows in memory

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Table:
    title: str
    headers: list[str]
    rows: list[list[str]]
    text_columns: int = 1

    def markdown(self) -> str:
        lines = [self.headers, ["---"] * len(self.headers), *self.rows]
        return f"{self.title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def by_arm(title: str, rows: Sequence[Row], columns: Sequence[str], cell: Callable[[Row], str]) -> Table:
    """A table with a line for each value of `columns`, and a column for each arm."""
    arms, lines = list(dict.fromkeys(row["arm"] for row in rows)), dict[tuple[str, ...], dict[str, str]]()
    for row in rows:
        lines.setdefault(tuple(str(row[column]) for column in columns), {})[row["arm"]] = cell(row)
    body = [[*line, *(cells.get(arm, "-") for arm in arms)] for line, cells in lines.items()]
    return Table(title, [*columns, *arms], body, len(columns))


class Task(ABC):
    """A benchmark. A case is a row of the `key` columns, and a prediction is a case with what one arm made of it."""

    name: str
    key: tuple[str, ...]
    settings: dict[str, Any]  # what must not change while a job is resumed
    text_columns: tuple[str, ...] = ("question", "prediction")  # these stay text in a spreadsheet

    @abstractmethod
    def parts(self) -> Iterable[list[Row]]:
        """The cases, in lists that share a context. One process does all of a list."""

    @abstractmethod
    def measure(self, arm: "Answerer", cases: list[Row]) -> Iterable[Row]:
        """The predictions for some cases of one part. A case that gets none is tried again when the job resumes."""

    @abstractmethod
    def summarise(self, predictions: list[Row], arms: list[str]) -> dict[str, Any]:
        """The results. Their `rows` also become results.csv."""

    @abstractmethod
    def report(self, results: dict[str, Any]) -> Iterable[Table | str]:
        """The results as tables and notes."""

    def asks(self, arm: Arm, case: Row) -> bool:
        """Whether the case is for this arm."""
        return True

    def work(self, case: Row) -> int:
        """What a case counts for in the time left."""
        return 1

    def check(self, saved: list[Row]) -> None:  # noqa: B027
        """Refuse to go on from saved predictions, for a reason that `settings` cannot show."""

    def plot(self, results: dict[str, Any], predictions: list[Row], title: str, folder: Path) -> None:  # noqa: B027
        """Save charts in the job's folder."""


def cases_of(task: Task, arms: Sequence[Arm]) -> list[Row]:
    most = MAX_PREDICTIONS // len(arms)
    if len(cases := list(islice(chain.from_iterable(task.parts()), most + 1))) > most:
        raise ConfigError(
            f"This job would make more than {MAX_PREDICTIONS:,} predictions. Use fewer --samples, or divide it."
        )
    return cases


def predictions_of(task: Task, cases: Iterable[Row], arms: Sequence[Arm], ledger: Ledger) -> list[Row]:
    return [row for case in cases for arm in arms if task.asks(arm, case) and (row := ledger.find(case | arm.columns))]


def run(
    task: Task,
    arms: Sequence[Arm],
    answerer: Callable[[Arm], "Answerer"],
    ledger: Ledger,
    shard: "Shard",
    report: Callable[[str, int, int], None] = lambda step, done, total: None,
) -> None:
    """`report` gets the step, and this process's finished and total work."""
    task.check(list(ledger.rows.values()))
    saved = {(row["arm"], row.get("version", 1)) for row in ledger.rows.values()}
    for arm in arms:
        if (arm.name, arm.version) not in saved and arm.name in dict(saved):
            logger.warning("`%s` has changed since its predictions were saved, so they are made again.", arm.name)

    steps = list(_pending(task, arms, ledger, shard))
    total, done = sum(task.work(case) for _, cases in steps for case in cases), 0
    for arm, cases in steps:
        label = f"{task.key[0]} {cases[0][task.key[0]]}: {arm.name}"
        report(label, done, total)
        for row in task.measure(answerer(arm), cases):
            ledger.add(row | arm.columns)
            report(label, done := done + task.work(row), total)


def _pending(task: Task, arms: Sequence[Arm], ledger: Ledger, shard: "Shard") -> Iterator[tuple[Arm, list[Row]]]:
    """Shares depend on no saved row, as processes read those at different times."""
    for number, part in enumerate(task.parts()):
        for arm in arms if shard.owns(number) else ():
            if cases := [case for case in part if task.asks(arm, case) and not ledger.find(case | arm.columns)]:
                yield arm, cases
