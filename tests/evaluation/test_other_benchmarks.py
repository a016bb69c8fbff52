import json
import math

import pytest
import torch

import ttt
from tests.helpers import ROOT, call, shared, token_losses
from ttt.evaluation.tasks.locomo_data import Question, read_conversations, score

BOOK = ROOT / "examples/book.txt"


def test_perplexity_scores_one_block_after_each_context(cli, trained, tmp_path):
    command = "eval", "perplexity", BOOK, "--model", trained, "--contexts", "100,300,2k", "--block", 40, "--json"
    rows = cli(*command, "--arms", "ridge,learned,learned-off,window", "--out", tmp_path).json()["rows"]
    loss = {(row["context"], row["arm"]): row["loss"] for row in rows}
    ids = ttt.encode(ttt.load_tokenizer(trained), BOOK.read_text(encoding="utf-8"), 2088)[-340:]
    expected = token_losses(call(ttt.load(trained), ids[None])[0][0], ids)[-40:].mean().item()
    assert loss[300, "learned"] == pytest.approx(expected, abs=1e-4)
    assert loss[300, "learned"] != pytest.approx(loss[300, "learned-off"], abs=1e-4)
    assert loss[2048, "learned"] is None
    assert loss[2048, "ridge"] != loss[2048, "window"]
    assert rows[0]["perplexity"] == pytest.approx(math.exp(rows[0]["loss"]))
    assert cli(*command, "--contexts", "1024k").fails_with("Use a longer text")


def test_perplexity_gives_window_the_attention_of_ridge_and_no_more_than_fits(cli, trained):
    command = "eval", "perplexity", BOOK, "--model", trained, "--block", 40, "--arms", "window,ridge", "--json"
    window, ridge = cli(*command, "--contexts", 200, "--window", 8).json()["rows"]
    assert window["loss"] == pytest.approx(ridge["loss"], abs=1e-5)  # within one chunk, so nothing is written yet
    assert {row["loss"] for row in cli(*command, "--contexts", "2k", "--window", 4096).json()["rows"]} == {None}


@pytest.mark.parametrize(
    ("prediction", "answer", "category", "expected"),
    [
        ("The paintings.", "a painting", "single-hop", 1),
        ("7 May", "7 May 2023", "temporal", 0.8),
        ("cats, fish", "dogs, cats", "multi-hop", 0.5),
        ("Yes", "yes; she likes it", "open-domain", 1),
        ("That is not mentioned.", "", "adversarial", 1),
        ("", "2022", "temporal", 0),
    ],
)
def test_locomo_f1(prediction, answer, category, expected):
    assert score(prediction, Question("?", answer, category)) == pytest.approx(expected)


def test_the_real_locomo_file_is_read_whole():
    conversations = read_conversations(shared("data/locomo/locomo10.json"))
    assert (len(conversations), sum(len(c.questions) for c in conversations)) == (10, 1986)


def test_locomo_runs_each_arm(cli, checkpoint, tmp_path):
    turns = [{"speaker": "Mira", "text": f"I saw {n} owls."} for n in range(40)]
    asked = [{"question": "What did Mira say about 7 owls?", "answer": 7, "category": c} for c in (2, 5)]
    talk = {"conversation": {"session_1": turns, "session_1_date_time": "1 pm on 8 May, 2023"}, "qa": asked}
    (data := tmp_path / "locomo.json").write_text(json.dumps([talk]))
    command = (
        "eval",
        "locomo",
        "--data",
        data,
        "--model",
        checkpoint,
        "--context-tokens",
        700,
        "--out",
        tmp_path / "out",
    )
    rows = {row["arm"]: row for row in cli(*command, "--json").json()["rows"] if row["category"] == "all"}
    assert {row["samples"] for row in rows.values()} == {1}
    sizes = [rows[arm]["prompt_tokens"] for arm in ("none", "records", "bm25", "context")]
    assert sizes[0] == sizes[1] < sizes[2] < 640 < sizes[3] <= 700 - 32
    lines = (tmp_path / "out/predictions/rank-0.jsonl").read_text().splitlines()
    said = {row["arm"]: row["prediction"] for row in map(json.loads, lines)}
    assert said["records"] != said["none"]
    data.write_text(json.dumps([{"qa": asked}]))
    assert cli(*command).fails_with("lacks 'conversation'")
    data.write_text(json.dumps([talk | {"qa": [asked[0] | {"answer": None}]}]))
    assert cli(*command).fails_with("lacks 'answer'")


@pytest.mark.parametrize("rule", ["learned", "ridge"])
def test_lm_eval_runs_a_local_task_with_the_write_on_and_off(trained, checkpoint, tmp_path, rule):
    lm_eval = pytest.importorskip("lm_eval")
    from lm_eval.tasks import TaskManager

    import ttt.evaluation.lm_eval_model

    text, folder = BOOK.read_text(encoding="utf-8")[:700], trained if rule == "learned" else checkpoint
    (tmp_path / "rows.jsonl").write_text(json.dumps({"context": text, "target": "end"}))
    data = {"data_files": {"test": str(tmp_path / "rows.jsonl")}, "cache_dir": str(tmp_path / "cache")}
    task = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
    task |= {"doc_to_text": "context", "doc_to_target": "target", "target_delimiter": ""}
    kinds = {"loglikelihood": {}, "generate_until": {"generation_kwargs": {"until": ["\n\n"], "max_gen_toks": 8}}}
    for kind, more in kinds.items():
        (tmp_path / f"{kind}.yaml").write_text(json.dumps(task | more | {"task": kind, "output_type": kind}))

    def responses(write):
        results = lm_eval.simple_evaluate(
            "ttt",
            f"pretrained={folder},write={write}",
            list(kinds),
            device="cpu",
            bootstrap_iters=0,
            task_manager=TaskManager(include_path=str(tmp_path), include_defaults=False),
        )
        return [results["samples"][kind][0]["filtered_resps"][0] for kind in kinds]

    (on, _), said_on = responses(True)
    (off, _), said_off = responses(False)
    model = ttt.load(folder) if rule == "learned" else ttt.patch(ttt.load(folder), ttt.TTTConfig("ridge"))
    ids = torch.tensor(ttt.load_tokenizer(folder)(text.rstrip() + text[len(text.rstrip()) :] + "end")["input_ids"])
    scored = 3 + len(text) - len(text.rstrip())
    for found, write in ((on, True), (off, False)):
        stream = ttt.Stream(model, None if rule == "learned" else 256, write)
        assert found == pytest.approx(-stream.read(ids)[-scored:].sum().item(), abs=1e-3)
    assert on != pytest.approx(off, abs=1e-3)
    assert said_on != said_off
