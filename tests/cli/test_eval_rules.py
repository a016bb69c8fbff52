import pytest

from tests.helpers import ROOT
from ttt.rules import registry


@pytest.fixture(autouse=True)
def built_in_rules_alone(monkeypatch):
    """Other tests register rules that fail on purpose."""
    monkeypatch.setattr(registry, "_rules", {name: registry.rule_class(name) for name in registry._BUILT_IN})


@pytest.fixture
def texts(tmp_path):
    story = (ROOT / "examples/book.txt").read_text(encoding="utf-8")
    for name, start in (("a.txt", 0), ("b.txt", 2000)):
        (tmp_path / name).write_text(story[start : start + 600], encoding="utf-8")
    return tmp_path / "a.txt", tmp_path / "b.txt"


def test_every_rule_is_measured_as_run_measures_it_and_a_second_job_resumes(cli, checkpoint, texts, tmp_path):
    model, plugin = ("--model", checkpoint), ("--plugin", ROOT / "examples/own_rule.py")
    job = "eval", "rules", *texts, *model, *plugin, "--out", tmp_path / "out", "--json"
    results = cli(*job).json()
    rows = {(row["text"], row["rule"]): row for row in results["rows"]}
    assert {rule for _, rule in rows} >= {"ridge", "slots", "sgd", "delta", "lact", "momentum"}
    assert {"learned", "ntp"} <= set(results["untrained"])
    alone, row = cli("run", texts[1], *model, "--best", "--json").json(), rows["b.txt", "slots"]
    assert alone["settings"]["rule"] == "slots"
    assert {arm: row[arm] for arm in alone["loss"]} == pytest.approx(alone["loss"], abs=1e-4)
    assert row["gain"] != 0 and row["time_ratio"] > 0 and row["state_bytes"] > rows["b.txt", "sgd"]["state_bytes"] > 0
    assert (tmp_path / "out/rules.png").stat().st_size > 0
    assert cli(*job).json()["rows"] == results["rows"]  # even the times


def test_the_table_and_the_name_best(cli, checkpoint, texts):
    result = cli("eval", "rules", texts[0], "--model", checkpoint, "--arms", "best")
    assert result.code == 0 and "gap closed" in result.out and " best " in result.out


def test_refusals(cli, checkpoint, texts):
    job = "eval", "rules", texts[0], "--model", checkpoint
    assert cli(*job, "--arms", "bm25").fails_with("names of rules")
    assert cli(*job, "--tokens", 100).fails_with("'a.txt' are too few")
    assert cli("run", texts[0], "--best", "--rule", "sgd").fails_with("two rules")
