import pytest


def test_recall_reports_every_arm_that_can_read_its_prompts(cli, checkpoint, tmp_path):
    options = "--counts", "16,80", "--samples", 4, "--plot", tmp_path / "recall.png", "--json"
    rows = cli("eval", "recall", "--model", checkpoint, *options).json()["rows"]
    arms = {count: {row["arm"] for row in rows if row["facts"] == count} for count in (16, 80)}
    assert arms[16] == {"none", "records", "merged", "bm25", "prompt"} == arms[80] | {"prompt"} != arms[80]
    correct = {arm: sum(r["correct"] for r in rows if (r["arm"], r["form"]) == (arm, "own words")) for arm in arms[16]}
    assert correct["records"] > correct["none"]
    assert (tmp_path / "recall.png").stat().st_size > 0


@pytest.mark.parametrize(("option", "message"), [("--arms=magic", "selected, records"), ("--counts=0", "from 1 to")])
def test_bad_options(cli, option, message):
    assert cli("eval", "recall", option).fails_with(message)
