"""Questions about long conversations: with no memory, records, BM25, and as much of the conversation as fits."""

import random
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from statistics import fmean, stdev
from typing import Any

from torch import Tensor

from ttt.evaluation.answering import answer_all
from ttt.evaluation.context_memory import ContextMemory, retriever
from ttt.evaluation.decoding import positions_of
from ttt.evaluation.ledger import Ledger, Row
from ttt.evaluation.prompting import Prompter
from ttt.evaluation.shards import Shard
from ttt.evaluation.tasks.locomo_data import CATEGORIES, Conversation, Question, score
from ttt.evaluation.tasks.ruler.scoring import without_reasoning
from ttt.modeling.patching import own_pass
from ttt.records.recalling import recall
from ttt.records.spans import split_spans

KEY = ("conversation", "index", "arm")
NEW_TOKENS, RETRIEVED = 32, 10
_BATCH = 16  # questions that are answered, and saved, together
_INSTRUCTION = 'Answer with a short phrase. If the conversation does not tell, say "not mentioned".\n'


def chosen(conversations: Sequence[Conversation], samples: int | None, seed: int) -> list[list[int]]:
    """For each conversation, which of its questions are asked: all, or a seeded sample of that many."""
    counts = [len(conversation.questions) for conversation in conversations]
    orders = [random.Random(f"{seed}/{number}").sample(range(count), count) for number, count in enumerate(counts)]
    return [order[:samples] for order in orders]


class Reader:
    """Answers by each arm. Records and BM25 get the same sentences, each after its speaker and date."""

    def __init__(self, lm: Any, prompter: Prompter, context_tokens: int | None, shortcuts: bool) -> None:
        self.lm, self.prompter, self._shortcuts = lm, prompter, shortcuts
        self._room = min(context_tokens or positions_of(lm.config), positions_of(lm.config)) - NEW_TOKENS

    def answerer(self, arm: str, conversation: Conversation) -> Callable[[list[Question]], list[tuple[str, int]]]:
        """A function from questions to each one's reply and the tokens of its prompt."""
        turns = conversation.turns
        lines = [f"{turn.speaker} said on {turn.date}: {span}" for turn in turns for span in split_spans(turn.text)]
        best, index, context = retriever(lines) if arm == "bm25" else None, None, ""
        if arm == "records":
            with own_pass(self.lm):
                index = self._memory.index("\n\n".join(lines))
        elif arm == "context":
            context = self._latest(conversation)

        def ids_of(question: Question) -> list[int]:
            found = "".join(f"{lines[i]}\n" for i in sorted(best(question.text, RETRIEVED))) if best else ""
            return self._ids(context + found, question)

        def answer(questions: list[Question]) -> list[tuple[str, int]]:
            prompts = [ids_of(question) for question in questions]

            def deltas_for(row: int) -> Mapping[int, Tensor]:
                if index is None:
                    return {}
                found = recall(index, self._memory.recorder, questions[row].text, prompts[row], self.prompter.chat)
                return {self._memory.recorder.layer: found.delta} if found else {}

            tokenizer, share = self.prompter.tokenizer, arm == "context"
            replies = answer_all(self.lm, tokenizer, prompts, NEW_TOKENS, deltas_for, share_start=share)
            return [(reply, len(prompt)) for reply, prompt in zip(replies, prompts, strict=True)]

        return answer

    @cached_property
    def _memory(self) -> ContextMemory:
        return ContextMemory(self.lm, self.prompter.tokenizer, lazy=self._shortcuts)

    def _ids(self, context: str, question: Question) -> list[int]:
        text = f"{context}\n{_INSTRUCTION}Question: {question.text}".lstrip("\n")
        return self.prompter.ids(text, "" if self.prompter.chat else "\nAnswer:")

    def _latest(self, conversation: Conversation) -> str:
        """The last turns that fit beside the longest question, with a date wherever it changes."""
        turns = conversation.turns
        longest = max(conversation.questions, key=lambda question: len(self._ids("", question)))

        def since(first: int) -> str:
            return "".join(
                (f"On {turn.date}:\n" if i == first or turn.date != turns[i - 1].date else "")
                + f"{turn.speaker}: {turn.text}\n"
                for i, turn in enumerate(turns[first:], first)
            )

        return since(
            bisect_left(range(len(turns)), True, key=lambda i: len(self._ids(since(i), longest)) <= self._room)
        )


def run(
    reader: Reader,
    conversations: Sequence[Conversation],
    asked: list[list[int]],
    arms: Sequence[str],
    ledger: Ledger,
    shard: Shard,
    report: Callable[[str, int, int], None] = lambda step, done, total: None,
) -> None:
    work = [
        (number, arm, pending)
        for number in filter(shard.owns, range(len(conversations)))
        for arm in arms
        if (pending := [index for index in asked[number] if (number, index, arm) not in ledger.rows])
    ]
    total, done = sum(len(pending) for _, _, pending in work), 0
    for number, arm, pending in work:
        report(f"conversation {number + 1}: {arm}", done, total)
        answer = reader.answerer(arm, conversations[number])
        for first in range(0, len(pending), _BATCH):
            batch = pending[first : first + _BATCH]
            questions = [conversations[number].questions[index] for index in batch]
            for index, question, (reply, tokens) in zip(batch, questions, answer(questions), strict=True):
                said = without_reasoning(reply, opened=reader.prompter.opens_reasoning)[0].strip().partition("\n")[0]
                row = {"conversation": number, "index": index, "arm": arm, "category": question.category}
                row |= {"question": question.text, "answer": question.answer, "prediction": reply}
                ledger.add(row | {"score": score(said, question), "prompt_tokens": tokens})
            report(f"conversation {number + 1}: {arm}", done := done + len(batch), total)


def summarise(predictions: list[Row], arms: Sequence[str]) -> list[Row]:
    """F1 in points, with the half-width of its 95% interval. "all" leaves out the adversarial questions."""
    rows = []
    for category in (*CATEGORIES.values(), "all"):
        wanted = set(CATEGORIES.values()) - {"adversarial"} if category == "all" else {category}
        for arm in arms:
            if own := [row for row in predictions if row["arm"] == arm and row["category"] in wanted]:
                scores = [100 * row["score"] for row in own]
                margin = round(1.96 * stdev(scores) / len(scores) ** 0.5, 2) if len(scores) > 1 else None
                row = {"category": category, "arm": arm, "samples": len(own), "f1": round(fmean(scores), 2)}
                rows.append(row | {"margin": margin, "prompt_tokens": round(fmean(r["prompt_tokens"] for r in own))})
    return rows
