import pytest
import torch
from ttt.records.recalling import recall

import ttt
from tests.helpers import SLIDING, assert_match, byte_tokenizer, learned, ridge, stock, tokens
from ttt.evaluation import decoding
from ttt.evaluation.context_memory import ContextMemory
from ttt.evaluation.intervals import difference_interval, score_interval
from ttt.evaluation.prompting import Prompter
from ttt.evaluation.tasks.ruler.arms import Arms, within_reach
from ttt.evaluation.tasks.ruler.results import summarise
from ttt.evaluation.tasks.ruler.samples import Cell
from ttt.evaluation.tasks.ruler.tasks import TASKS, Query
from ttt.modeling.patching import own_pass

QUERY = Query(
    "The sky is blue. The code of Mira is 4821.\nThe sky is blue. The code of Noor is 7730. Rain falls.\n",
    "What is the code of Noor?",
    " The code of Noor is",
)


@pytest.mark.parametrize("lazy", [True, False])
def test_the_shortcut_gives_the_delta_of_remember(tmp_path, family, lazy):
    model, tokenizer, prompt = ridge(family), byte_tokenizer(), QUERY.question + QUERY.prefix
    session = ttt.Store(tmp_path).session("a", model, tokenizer)
    session.remember(QUERY.context)
    with own_pass(model):
        memory = ContextMemory(model, tokenizer, lazy=lazy)
        memory.index("Rain falls. The code of Noor is 1111.")
        found = recall(memory.index(QUERY.context), memory.recorder, prompt, tokenizer(prompt)["input_ids"], False)
    expected = session.deltas(prompt)[2]
    assert expected.any()
    assert (found.delta - expected).norm() <= 0.01 * expected.norm()


def test_recall_says_what_a_session_does_with_no_context_in_its_prompt(tmp_path):
    model, prompter = ridge(), Prompter(byte_tokenizer(), chat=False)
    session = ttt.Store(tmp_path).session("a", model, prompter.tokenizer)
    session.remember(QUERY.context)
    on, off = (Arms(model, prompter, shortcuts=False).answer(arm, QUERY, 6) for arm in ("recall", "recall-off"))
    assert on.prompt_tokens == off.prompt_tokens == len(QUERY.question + QUERY.prefix)
    assert prompter.text(on.ids) == session.complete(QUERY.question + QUERY.prefix, 6).text
    assert on.ids != off.ids


@pytest.mark.parametrize(("window", "chunk", "length"), [(4, 4, 50), (6, 4, 61), (3, 2, 40), (0, 8, 33), (8, 8, 20)])
def test_the_window_shortcut_changes_no_prediction(window, chunk, length):
    model, ids, more = ridge(chunk=chunk), tokens(length).tolist(), tokens(9, seed=1)
    streams = [ttt.Stream(model, window, write=False) for _ in range(2)]
    for stream, own in zip(streams, (ids, within_reach(ids, window, chunk, 3)), strict=True):
        stream.read(own)
    assert_match(streams[0].read(more), streams[1].read(more))
    assert streams[1].tokens < streams[0].tokens or length == 20


@pytest.mark.parametrize("settings", [{}, SLIDING])
def test_the_learned_arms_match_generate_also_in_pieces(monkeypatch, settings):
    monkeypatch.setattr(decoding, "_PIECE", 7)
    model, prompter = learned(model=stock("qwen3", **settings)), Prompter(byte_tokenizer(), chat=False)
    ids = torch.tensor([prompter.ids(QUERY.context + QUERY.question, QUERY.prefix)])
    on, off = (Arms(model, prompter).answer(arm, QUERY, 8).ids for arm in ("learned", "learned-off"))
    assert on == model.generate(ids, max_new_tokens=8)[0, -8:].tolist()
    assert on != off == ttt.unpatch(model).generate(ids, max_new_tokens=8)[0, -8:].tolist()


def test_bm25_puts_the_best_sentence_in_the_prompt():
    reply = Arms(ridge(), Prompter(byte_tokenizer(), chat=False), sentences=1).answer("bm25", QUERY, 1)
    assert reply.prompt_tokens == len("The code of Noor is 7730.\n" + QUERY.question + QUERY.prefix)


def test_intervals():
    assert score_interval([1] * 8 + [0] * 2) == pytest.approx((0.4902, 0.9433), abs=1e-4)  # Wilson's
    assert score_interval([1] * 10) == pytest.approx((0.7225, 1), abs=1e-4)
    low, high = difference_interval([0] * 10)
    assert -0.2 < low == -high < 0


def test_only_the_mean_of_all_tasks_has_an_effective_length():
    cells = [Cell(task, length, 2) for length in (4096, 8192) for task in TASKS]
    row = {"prediction": "a", "prompt_tokens": 1, "seconds": 1, "peak_bytes": 1, "over_length": 0, "cut_off": 0}
    saved = {
        (c.task, c.length, i, arm): row | {"index": i, "score": float(arm == "ridge" and (c.length == 4096 or i))}
        for c in cells
        for i in range(2)
        for arm in ("ridge", "window")
    }
    results = summarise(saved, cells, ["ridge", "window"])
    assert results["effective_length"] == {"ridge": 4096, "window": 0}
    assert [(mean["length"], mean["difference"]) for mean in results["mean_differences"]] == [(4096, 100), (8192, 50)]
    assert summarise(saved, cells[:4], ["ridge"])["effective_length"] == {"ridge": None}
