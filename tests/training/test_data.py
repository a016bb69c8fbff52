import gzip
import json
import unicodedata

import pyarrow
import pyarrow.parquet
import pytest
import torch

import ttt
from tests.helpers import assert_identical, byte_tokenizer, stock
from tests.training.helpers import documents, write_jsonl
from ttt.training.packing import TextRows
from ttt.training.recall import RecallRows
from ttt.training.recipe import Data, Recall, Source
from ttt.training.rows import IGNORED
from ttt.training.sources import Documents

TOKENIZER = byte_tokenizer(adds_start=True)
TEXTS = ["Zoë wrote\nthis.", "And “this”, \u2028 too.", "The end."]


def read(path, **options):
    return [text for text, _ in Documents(Source(str(path), **options)).read(None)]


def text_rows(*sources, seed=0, **settings):
    return TextRows(Data(list(sources), **{"length": 16, "held_out_rows": 2} | settings), TOKENIZER, seed)


def pieces(batch):
    """The text of the labels of each document in each row."""
    return [
        TOKENIZER.decode(part[part != IGNORED], skip_special_tokens=True)
        for labels, positions in zip(batch.labels, batch.positions, strict=True)
        for part in labels.tensor_split((positions == 0).nonzero()[1:, 0])
    ]


@pytest.mark.filterwarnings("ignore:.*'4.png', are left out")
@pytest.mark.parametrize("streaming", [False, True])
def test_every_format_gives_the_same_documents(tmp_path, streaming):
    lines = write_jsonl(tmp_path / "a.jsonl", [*TEXTS, " ", None], "body").read_bytes()
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(lines))
    (tmp_path / "a.json").write_text(json.dumps([{"body": text} for text in TEXTS], indent=1))
    pyarrow.parquet.write_table(pyarrow.table({"id": [1, 2, 3], "body": TEXTS}), tmp_path / "a.parquet")
    (tmp_path / "one.txt").write_text("\n \n\n".join(TEXTS), encoding="utf-8")
    (tmp_path / "many/.hidden").mkdir(parents=True)
    for name, text in zip(["0.txt", "1.TXT", "2.md", ".hidden/3.txt", "4.png"], TEXTS * 2, strict=False):
        (tmp_path / "many" / name).write_text(text + "\n", encoding="utf-8")
    for name in ("a.jsonl", "a.jsonl.gz", "a.json", "a.parquet", "many", "many/[0-9]*"):
        assert read(tmp_path / name, column="body", streaming=streaming) == TEXTS
    assert read(tmp_path / "one.txt", document="paragraph", streaming=streaming) == TEXTS
    assert read(tmp_path / "one.txt", document="line", streaming=streaming) == "\n".join(TEXTS).split("\n")


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_lines_as_windows_saves_them(tmp_path, monkeypatch, encoding, is_large):
    if is_large:
        monkeypatch.setattr("ttt.io.text.MAX_FILE_BYTES", 1)
    texts = [unicodedata.normalize("NFD", text).replace("\n", "\r\n") for text in TEXTS]
    lines = write_jsonl(tmp_path / "a.jsonl", texts).read_text(encoding="utf-8")
    (tmp_path / "a.jsonl").write_bytes(("\n" + lines).replace("\n", "\r\n\r\n").encode(encoding))
    assert read(tmp_path / "a.jsonl") == TEXTS


def test_a_changed_file_misses_the_cache(tmp_path):
    assert read(write_jsonl(tmp_path / "a.jsonl", ["old"])) == ["old"]
    assert read(write_jsonl(tmp_path / "a.jsonl", ["newer"])) == ["newer"]


def test_parquet_files_are_copied_by_datasets_and_checked_by_us(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"text": TEXTS[:1]}), tmp_path / "a[1].parquet")
    for last in ("old", "newer"):
        pyarrow.parquet.write_table(pyarrow.table({"id": [1, 2], "text": [None, last]}), tmp_path / "b.parquet")
        assert read(tmp_path) == [TEXTS[0], last]
    pyarrow.parquet.write_table(pyarrow.table({"body": TEXTS}), tmp_path / "c.parquet")
    with pytest.raises(ttt.InputError, match=r"c\.parquet', row 1: there is no column `text`; it has `body`"):
        read(tmp_path)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_source_names_its_encoding(tmp_path, streaming):
    (tmp_path / "a.txt").write_bytes("Łąka za młynem.".encode("latin2"))
    assert read(tmp_path / "a.txt", encoding="latin2", streaming=streaming) == ["Łąka za młynem."]


def test_a_data_set_that_datasets_loads_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    (tmp_path / "set").mkdir()
    write_jsonl(tmp_path / "set/test.jsonl", TEXTS, "body")
    for streaming in (False, True):
        source = Source(hub=str(tmp_path / "set"), split="test", column="body", streaming=streaming)
        assert [text for text, _ in Documents(source).read(None)] == TEXTS
    with pytest.raises(ttt.InputError, match="no column `text`; it has `body`"):
        next(Documents(Source(hub=str(tmp_path / "set"), split="test")).read(None))
    with pytest.raises(ttt.LoadError, match="Cannot read the data set 'nobody/nothing'"):
        Documents(Source(hub="nobody/nothing"))


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b\n', r"a.jsonl', line 3: this is not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', r"a.jsonl', line 2: there is no column `text`; it has `body`"),
        ("a.jsonl", b'{"text": "a"}\n{"text": [1]}', r"line 2: `text` holds list"),
        ("a.jsonl", b'{"text": "a"}\n"b"', r"line 2: expected an object"),
        ("a.jsonl", b'{"text": "\\ud800"}', r"line 1: `text` is not valid Unicode"),
        ("a.jsonl", b'{"text": ""}', r"a.jsonl' holds no document"),
        ("a.jsonl", b"", r"a.jsonl' holds no document"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n{"text": "\xff"}'), r"line 2: not UTF-8"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}')[:-9], r"Cannot read .*a.jsonl.gz"),
        ("a.parquet", b"cut short", r"a.parquet' is not a whole Parquet file"),
        ("a.csv", b"text\na", r"format of .*a.csv' is unknown"),
        ("a.txt", None, r"There is no file .*a.txt"),
    ],
    ids=range(12),
)
def test_bad_data_is_named(tmp_path, name, content, message, streaming):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ttt.InputError, match=message):
        read(tmp_path / name, streaming=streaming)


def test_packing_keeps_every_token_and_marks_every_start(tmp_path):
    texts = documents(20)
    source = Source(str(write_jsonl(tmp_path / "a.jsonl", texts)))
    batch = text_rows(source, held_out=[source], held_out_rows=1000).held_out
    inputs = TOKENIZER.decode(batch.ids[batch.labels != IGNORED], skip_special_tokens=True)
    assert sorted(inputs) == sorted("".join(texts))
    assert (batch.labels == TOKENIZER.eos_token_id).sum() == len(texts)
    assert batch.scored > (len(batch) - 1) * 16
    real = batch.labels != IGNORED
    assert_identical((batch.ids == TOKENIZER.bos_token_id)[real], (batch.positions == 0)[real])
    follows = (batch.positions > 0)[:, 1:] & real[:, 1:]
    assert_identical(batch.ids[:, 1:][follows], batch.labels[:, :-1][follows])
    assert (batch.positions.diff()[follows] == 1).all()


def test_weights_are_shares_of_tokens(tmp_path):
    short = Source(str(write_jsonl(tmp_path / "a.jsonl", documents(30, 8, 12, "ab"))), weight=3)
    long = Source(str(write_jsonl(tmp_path / "b.jsonl", documents(5, 200, 300, "xy"))), streaming=True)
    text = "".join(pieces(text_rows(short, long).take(300)))
    assert sum(letter in "xy" for letter in text) / len(text) == pytest.approx(0.25, abs=0.03)


def test_held_out_text_is_never_trained_on(tmp_path):
    many = write_jsonl(tmp_path / "a.jsonl", ["1234567"] * 2 + ["7654321"] + documents(60, letters="ab") + ["1234567"])
    (tmp_path / "book.txt").write_text("9" * 10 + "xy" * 200)
    rows = text_rows(Source(str(many)), Source(str(tmp_path / "book.txt")))
    assert {"1234567", "7654321"} <= set(pieces(rows.held_out))
    assert "".join(pieces(rows.held_out)).count("9") == 10
    assert set("".join(pieces(rows.take(600)))) == set("abxy")


def test_a_held_out_file_in_a_training_folder_is_never_trained_on(tmp_path):
    (tmp_path / "a.txt").write_text("ab" * 50)
    (tmp_path / "b.txt").write_text("xy" * 50)
    held_out = [Source(str(tmp_path / "b.txt"))]
    rows = text_rows(Source(str(tmp_path)), held_out=held_out)
    assert set("".join(pieces(rows.held_out))) == set("xy")
    assert set("".join(pieces(rows.take(40)))) == set("ab")
    with pytest.raises(ttt.InputError, match="no text to train on that is not held out"):
        text_rows(*held_out, held_out=held_out).take(1)


@pytest.mark.parametrize("streaming", [False, True])
def test_blank_files_are_skipped_and_unknown_ones_are_reported(tmp_path, streaming):
    for name, content in {"a.txt": b"", "b.jsonl": "\r\n".encode("utf-16"), "c.txt": b"text", "d.zst": b"?"}.items():
        (tmp_path / name).write_bytes(content)
    with pytest.warns(ttt.TTTWarning, match=r"1 file\(s\) .* such as 'd.zst', are left out"):
        assert read(tmp_path, streaming=streaming) == ["text"]


def test_min_length(tmp_path):
    source = Source(str(write_jsonl(tmp_path / "a.jsonl", documents(30, 3, 9, "ab") + documents(9, 10, 30, "xy"))))
    assert set("".join(pieces(text_rows(source, min_length=10).take(50)))) == set("xy")
    with pytest.raises(ttt.InputError, match="no document of 31 tokens"):
        text_rows(source, min_length=31)


@pytest.mark.parametrize("block", [4, 5, 1024])
def test_the_place_in_the_data_is_restored_exactly(tmp_path, monkeypatch, block):
    monkeypatch.setattr("ttt.training.packing._BLOCK_DOCUMENTS", block)
    for index in range(3):
        write_jsonl(tmp_path / f"{index}.jsonl", documents(5, letters=f"ab{index}"))
    sources = Source(str(tmp_path), streaming=True), Source(str(tmp_path / "[01]*"), weight=2)
    rows, places, taken = text_rows(*sources), [], []
    for _ in range(10):
        places.append(json.dumps(rows.state()))
        taken.append(rows.take(9).ids)
    assert all(source["epoch"] >= 1 for source in rows.state()["sources"])
    for step in (2, 5, 8):
        again = text_rows(*sources)
        again.restore(json.loads(places[step]))
        assert_identical(again.take(18).ids, torch.cat(taken[step : step + 2]))
    assert not torch.equal(text_rows(*sources, seed=1).take(9).ids, taken[0])


def test_recall_rows_are_new_and_out_of_attentions_reach():
    config = stock("qwen3", use_sliding_window=True, sliding_window=4, max_window_layers=0).config
    rows = RecallRows(Recall(pairs=5, gap=9), config, 64, seed=0)
    batch = rows.take(64)
    assert (
        len({tuple(row[:10]) for row in torch.cat([batch.ids, rows.held_out.ids, rows.take(64).ids]).tolist()}) == 192
    )
    for ids, labels in zip(batch.ids.tolist(), batch.labels.tolist(), strict=True):
        asked = {ids[i]: label for i, label in enumerate(labels) if label != IGNORED}
        assert (asked, len(asked)) == (dict(zip(ids[:10:2], ids[1:10:2], strict=True)), 5)
        assert set(labels[:19]) == {IGNORED}
    with pytest.raises(ttt.ConfigError, match="reaches 9 tokens back"):
        RecallRows(Recall(gap=8), config, 1, seed=0)
    with pytest.raises(ttt.ConfigError, match="full attention"):
        RecallRows(Recall(), stock().config, 1, seed=0)
