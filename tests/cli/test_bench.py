import pytest

pytestmark = pytest.mark.filterwarnings("error::ttt.TTTWarning")


def test_every_row_is_a_ratio_of_what_was_measured(cli, checkpoint):
    found = cli("bench", "--quick", "--repeats", 1, "--model", checkpoint, "--device", "cpu", "--json").json()
    assert [row["name"] for row in found["rows"]] == [
        *(f"learned {what}" for what in ("prefill", "decoding", "training step", "training memory")),
        *("ridge stream", "remember", "stored bytes", "ask", "batch throughput", "snapshot", "revert", "forget"),
    ]
    for row in found["rows"]:
        assert 0 < row["spread"][0] <= row["ratio"] <= row["spread"][1]
        assert row["repeats"] > 1 or row["ratio"] == pytest.approx(row["ours"] / row["baseline"])


def test_the_table_and_an_unknown_part(cli):
    assert "≤ 1.08" in cli("bench", "--quick", "--only", "prefill", "--device", "cpu").out
    assert cli("bench", "--only", "speed").fails_with("Choose among: prefill")
