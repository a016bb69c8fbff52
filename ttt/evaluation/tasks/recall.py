"""Recall of made-up facts from records, beside no memory and beside putting the text in the prompt."""

import random
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ttt.evaluation.answering import answer_all
from ttt.evaluation.context_memory import retriever
from ttt.evaluation.tasks.facts import HELD_OUT, UNRELATED, Fact, make_facts, people
from ttt.modeling.families import causal_lm
from ttt.prompts import chat_ids, plain_prompt_ids
from ttt.sessions.session import Session
from ttt.sessions.store import Store

NEW_TOKENS = {False: 8, True: 24}  # for a completion, and for a chat reply
_RETRIEVED, _CHANGED = 3, 24

Row = dict[str, Any]


@dataclass(frozen=True)
class Case:
    form: str
    group: str  # "tuned", "held-out wording" or "held-out kind"
    prompt: str
    value: str
    chat: bool = False


def cases_of(fact: Fact, wording: int) -> list[Case]:
    group = "held-out kind" if fact.kind in HELD_OUT else "tuned"
    own = Case("own words", group, fact.own_words, fact.value)
    if fact.person is None:
        return [own, Case("my question", group, fact.kind.mine[1], fact.value, chat=True)]
    if wording and group == "tuned":
        group = "held-out wording"
    return [
        own,
        Case("reworded", group, fact.kind.rewordings[wording].format(fact.person), fact.value),
        Case("question", group, fact.kind.questions[wording].format(fact.person), fact.value, chat=True),
    ]


def is_correct(answer: str, value: str) -> bool:
    """The value stands in the answer as a whole word, in any case."""
    return re.search(rf"(?<!\w){re.escape(value)}(?!\w)", answer, re.IGNORECASE) is not None


def evaluate(
    model: Any,
    tokenizer: Any,
    counts: Sequence[int],
    arms: Sequence[str],
    *,
    samples: int,
    rival_samples: int,
    seed: int,
    report: Callable[[str], None] = lambda step: None,
) -> list[Row]:
    """Rows of `facts`, `arm`, `form`, `group`, `correct` and `samples`. Prompts too long to read have none.

    `none` and `records` are asked about `samples` facts, and the other arms about the first `rival_samples`.
    """
    rows: list[Row] = []
    with tempfile.TemporaryDirectory() as folder:
        session, told = Store(folder, keep_text=False).session("recall", model, tokenizer), 0
        trial = _Trial(causal_lm(model), tokenizer, session)
        for count in sorted(set(counts)):
            facts, draw = make_facts(count, seed), random.Random(seed)
            if {"records", "merged"} & set(arms):
                report(f"{count:,} facts: remember")
                session.remember("\n\n".join(fact.text for fact in facts[told:]))
                told = count
            asked = draw.sample(facts, min(samples, count))
            cases = [cases_of(fact, draw.randrange(2)) for fact in asked]
            for arm in arms:
                report(f"{count:,} facts: {arm}")
                chosen = cases if arm in ("none", "records") else cases[:rival_samples]
                marks = list(trial.marks(arm, facts, [case for group in chosen for case in group]))
                if arm == "records":
                    marks += [*trial.gate_marks(facts, seed), *trial.change_marks(asked[:_CHANGED], draw)]
                rows += [{"facts": count, "arm": arm} | row for row in _tally(marks)]
    return rows


def _tally(marks: list[tuple[Case, bool]]) -> list[Row]:
    groups = defaultdict(list)
    for case, mark in marks:
        groups[case.form, case.group].append(mark)
    return [
        {"form": form, "group": group, "correct": sum(found), "samples": len(found)}
        for (form, group), found in groups.items()
    ]


@dataclass(frozen=True)
class _Trial:
    lm: Any
    tokenizer: Any
    session: Session

    def marks(self, arm: str, facts: list[Fact], cases: list[Case]) -> Iterator[tuple[Case, bool]]:
        texts = [fact.text for fact in facts]
        context = _retriever(texts) if arm == "bm25" else lambda prompt: texts if arm == "prompt" else []
        merged = self.session.merged_deltas() if arm == "merged" else {}
        for chat in (False, True):
            batch = [case for case in cases if case.chat == chat]
            prompts = [self._ids("\n".join([*context(case.prompt), case.prompt]), chat) for case in batch]
            if not batch or max(map(len, prompts)) + NEW_TOKENS[chat] > self.lm.config.max_position_embeddings:
                continue

            def deltas_for(index: int, batch: list[Case] = batch, chat: bool = chat) -> Any:
                return self.session.deltas(batch[index].prompt, chat=chat) if arm == "records" else merged

            share = arm in ("none", "bm25", "prompt")
            answers = answer_all(self.lm, self.tokenizer, prompts, NEW_TOKENS[chat], deltas_for, share_start=share)
            yield from ((case, is_correct(text, case.value)) for case, text in zip(batch, answers, strict=True))

    def gate_marks(self, facts: list[Fact], seed: int) -> Iterator[tuple[Case, bool]]:
        """Prompts that should get no Δ. The strangers share first and last names with known people."""
        half = len(UNRELATED) // 2
        cases = [Case("unrelated", "tuned" if i < half else "held-out wording", p, "") for i, p in enumerate(UNRELATED)]
        known = [fact for fact in facts if fact.person is not None]
        for fact, stranger in zip(known, people(seed)[-24:], strict=False):
            own, _, question = cases_of(replace(fact, person=stranger), 0)
            cases += [replace(own, form="stranger"), replace(question, form="stranger")]
        yield from ((case, not self.session.deltas(case.prompt, chat=case.chat)) for case in cases)

    def change_marks(self, facts: list[Fact], draw: random.Random) -> Iterator[tuple[Case, bool]]:
        """Tell new values, ask in the facts' own words, forget the new values, and ask again."""
        changed = [replace(f, value=draw.choice([v for v in f.kind.values if v != f.value])) for f in facts]
        write = self.session.remember("\n\n".join(fact.text for fact in changed))
        yield from self.marks("records", [], [replace(cases_of(f, 0)[0], form="changed") for f in changed])
        self.session.forget(write.id)
        yield from self.marks("records", [], [replace(cases_of(f, 0)[0], form="change forgotten") for f in facts])

    def _ids(self, prompt: str, chat: bool) -> list[int]:
        return chat_ids(self.tokenizer, prompt, ()) if chat else plain_prompt_ids(self.tokenizer, prompt)


def _retriever(texts: list[str]) -> Callable[[str], list[str]]:
    """BM25's best few texts for a prompt, the best one last."""
    best = retriever(texts)
    return lambda prompt: [texts[i] for i in reversed(best(prompt, _RETRIEVED))]
