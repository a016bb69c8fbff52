import pytest

import ttt
from tests.helpers import byte_tokenizer, ridge
from ttt.evaluation.answering import answer_all
from ttt.evaluation.tasks.facts import HELD_OUT, MAX_FACTS, TUNED, make_facts, people
from ttt.evaluation.tasks.recall import cases_of, is_correct


def test_facts_are_seeded_distinct_and_never_in_their_own_prompts():
    facts = make_facts(MAX_FACTS, 0)
    assert facts[:100] == make_facts(100, 0) != make_facts(100, 1)
    assert len({(fact.person, fact.kind.name) for fact in facts}) == MAX_FACTS
    assert {fact.kind for fact in facts[:16]} == {*TUNED, *HELD_OUT}
    assert not {fact.person for fact in facts} & set(people(0)[-24:])  # the strangers
    for fact in facts[:600]:
        assert fact.text.startswith(f"{fact.own_words} {fact.value}")
        assert not any(is_correct(case.prompt, fact.value) for wording in (0, 1) for case in cases_of(fact, wording))


@pytest.mark.parametrize(("answer", "right"), [("It is 482.", True), ("4821", False), ("1482", False)])
def test_only_the_whole_value_counts(answer, right):
    assert is_correct(answer, "482") == right


def test_batched_answers_equal_the_sessions_own(tmp_path):
    model, tokenizer = ridge(), byte_tokenizer()
    session = ttt.Store(tmp_path).session("a", model, tokenizer)
    prompts = ["The code of Mira is", "The code of Kwame Osei is", "The code of nobody"]
    ids = [tokenizer(prompt).input_ids for prompt in prompts]
    plain = [session.complete(prompt).text for prompt in prompts]
    assert answer_all(model, tokenizer, ids, 8, share_start=True) == plain
    session.remember("The code of Mira is 1234.\n\nThe code of Kwame Osei is 9876.")
    recalled = answer_all(model, tokenizer, ids, 8, lambda index: session.deltas(prompts[index]))
    assert recalled == [session.complete(prompt).text for prompt in prompts] != plain
