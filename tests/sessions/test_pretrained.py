"""Recall on a real model, where words have meanings."""

import re

import pytest

import ttt
from tests.helpers import ROOT

pytestmark = pytest.mark.pretrained

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
FACTS = """Mira Okafor lives in Tallinn. Mira Duval lives in Quito. Mira Okafor works as a florist.
The locker code of Ravi Novak is 7305. My locker code is 4821. Order 1254 ships by rail."""


@pytest.fixture(scope="module")
def sessions(tmp_path_factory):
    model, tokenizer = ttt.patch(ttt.load(NAME, dtype="float32"), ttt.TTTConfig("ridge")), ttt.load_tokenizer(NAME)
    store = ttt.Store(tmp_path_factory.mktemp("store"), keep_text=False)
    told, untold = (store.session(name, model, tokenizer) for name in ("told", "untold"))
    told.remember(FACTS)
    return told, untold


@pytest.mark.parametrize(
    ("how", "prompt", "value"),
    [
        ("complete", "The locker code of Ravi Novak is", "7305"),
        ("complete", "By profession, Mira Okafor is a", "florist"),
        ("ask", "Where does Mira Duval live?", "Quito"),
        ("ask", "What is my locker code?", "4821"),
    ],
)
def test_a_fact_is_recalled_only_where_it_was_told(sessions, how, prompt, value):
    assert [value in getattr(session, how)(prompt, 16).text for session in sessions] == [True, False]


@pytest.mark.parametrize(
    "prompt", ["Why is the sky blue?", "Ravi Duval lives in", "What does a florist do?", "Order 1524 ships by"]
)
def test_the_gate_gives_no_delta(sessions, prompt):
    assert sessions[0].deltas(prompt) == {}


@pytest.mark.parametrize(
    ("older", "newer", "question", "newer_wins"),
    [
        ("Noor lives in Oslo.", "Noor now lives in Rome.", "OK, where does Noor live?", True),
        ("My birthday is in May.", "My birthday is in June.", "When is my birthday?", True),
        ("My birthday is in May.", "My wife's birthday is in June.", "When is my birthday?", False),
        ("Noor lives in Oslo.", "Noor's brother lives in Rome.", "Where does Noor live?", False),
        ("My work phone ends in 12.", "My home phone ends in 34.", "What is my work phone?", False),
        (
            "Will's best colour is red.",
            "Tom's best colour is teal.",
            "What is Will's best colour?",
            False,
        ),
        ("Noor lives in Oslo.", "Ilse lives in Rome.", "where does noor live", False),
        ("Мира живёт в Осло.", "Том живёт в Риме.", "Где живёт Мира?", False),
        (
            "The meeting with the auditors takes place on Friday.",
            "I like jazz.",
            "When is the meeting?",
            False,
        ),
    ],
)
def test_only_a_restated_fact_supersedes(sessions, older, newer, question, newer_wins):
    session = sessions[1]
    ids = [session.remember(text).id for text in (older, newer)]
    used = session.ask(question, 1).write_ids
    session.revert("clean")
    assert used == [ids[newer_wins]]


def test_a_hyphenated_name_is_one_term(sessions):
    session = sessions[1]
    ids = [session.remember(f"The pin for {door} is {n}204.").id for n, door in enumerate(["north-gate", "gate-north"])]
    used = session.complete("The pin for north-gate is", 1).write_ids
    session.revert("clean")
    assert used == ids[:1]


def test_an_answer_can_follow_several_records(sessions):
    session, pieces = sessions[1], []
    texts = "Ottoline Vasquez keeps bees.", "Ravi Novak plays chess.", "Ottoline Vasquez speaks Basque."
    ids = [session.remember(text).id for text in texts]
    one = session.ask("Who is Ottoline Vasquez?")
    several = session.ask("Who is Ottoline Vasquez?", records=4, on_text=pieces.append)
    unrelated = session.ask("Why is the sky blue?", 2, records=4)
    session.revert("clean")
    assert len(one.write_ids) == 1 and set(several.write_ids) == {ids[0], ids[2]} and unrelated.write_ids == []
    assert "bees" in several.text and "Basque" in several.text and "".join(pieces).strip() == several.text


def test_the_readmes_example(tmp_path, monkeypatch, capsys):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)
    (tmp_path / "examples").mkdir()
    (tmp_path / "examples/book.txt").write_text((ROOT / "examples/book.txt").read_text("utf-8")[:1500], "utf-8")
    monkeypatch.chdir(tmp_path)
    exec(example, {})
    assert "4821" in capsys.readouterr().out
