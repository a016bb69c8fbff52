"""Reading a recipe, and the recipes in configs/."""

import json
from dataclasses import replace

import pytest
from transformers import AutoConfig

import ttt
from tests.helpers import ROOT, stock
from tests.training.helpers import documents, records, save, write_jsonl
from ttt.training import dry_run, read_recipe, train

RECIPES = sorted(path.stem for path in (ROOT / "configs").glob("*.yaml"))
PLAIN = "mode: continued\nmodel:\n  base: a/b  # é\ndata:\n  sources: a.txt\nlearning_rate: 5e-6\nsteps: 1e3\n"
SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}


@pytest.fixture
def plain(tmp_path):
    (tmp_path / "plain.yaml").write_text(PLAIN, encoding="utf-8")
    return tmp_path / "plain.yaml"


@pytest.fixture
def offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)


def test_numbers_and_overrides(plain):
    recipe = read_recipe(plain)
    assert (recipe.learning_rate, recipe.steps, recipe.output_dir) == (5e-6, 1000, "checkpoints/plain")
    overrides = ["seed=3", "warmup=1E-2", "lora.rank=4", "fast_weights.layers=[1,2]", "data.sources=[a.txt,b.txt]"]
    recipe = read_recipe(plain, [*overrides, "mode=fast_weights", "data.sources.1.weight=2", "data.held_out=*.txt"])
    assert (recipe.warmup, recipe.lora.rank, recipe.fast_weights.layers) == (0.01, 4, [1, 2])
    assert [(s.path, s.weight) for s in recipe.data.sources + recipe.data.held_out] == [
        ("a.txt", 1),
        ("b.txt", 2),
        ("*.txt", 1),
    ]
    assert recipe.output_dir == "checkpoints/plain-seed3"


@pytest.mark.parametrize("name", ["2026-01-02", "007", "1.10", "3e-4", "12:30", "1234e56"])
def test_text_that_looks_like_a_number_is_kept_as_typed(plain, name):
    recipe = read_recipe(plain, [f"output_dir={name}", f"model.revision={name}"])
    assert (recipe.output_dir, recipe.model.revision) == (name, name)


def test_numbers_are_decimal_everywhere(plain):
    recipe = read_recipe(plain, ["steps=0100", "seed=00", "keep=1_000", "model.config={a: [1e-6, 2], b: {c: yarn}}"])
    assert (recipe.steps, recipe.keep, recipe.output_dir) == (100, 1000, "checkpoints/plain")
    assert json.dumps(recipe.model.config) == '{"a": [1e-06, 2], "b": {"c": "yarn"}}'


@pytest.mark.parametrize("source", ["b.jsonl", "[b.jsonl]", "{path: b.jsonl}"])
def test_a_source_from_the_command_line_takes_further_keys(plain, source):
    (found,) = read_recipe(plain, [f"data.sources={source}", "data.sources.0.column=body"]).data.sources
    assert (found.path, found.column) == ("b.jsonl", "body")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_recipe_as_windows_saves_it(plain, encoding):
    expected = read_recipe(plain)
    plain.write_bytes(PLAIN.replace("\n", "\r\n\r\n").encode(encoding))
    assert read_recipe(plain) == expected


def test_plugins_rules_and_encodings(plain, tmp_path):
    (tmp_path / "own.py").touch()
    plain.write_text(PLAIN + "plugin: own.py\nfast_weights: {rule: hebb, options: {decay: 9e-1, on: no}}", "utf-8")
    recipe = read_recipe(plain, ["data.held_out={path: b.txt, encoding: latin2}"], encoding="cp1250")
    assert (recipe.plugins, recipe.fast_weights.rule) == ([str(tmp_path / "own.py")], "hebb")
    assert recipe.fast_weights.options == {"decay": 0.9, "on": False}
    assert (recipe.data.sources[0].encoding, recipe.data.held_out[0].encoding) == ("cp1250", "latin2")


def test_sections_are_switched_on_and_off(plain):
    assert read_recipe(plain, ["mode=fast_weights", "lora=true"]).lora.rank == 16
    recipe = read_recipe(plain, ["fast_weights=false", "wandb=no", "resume=yes", "steps=3.0"])
    assert (recipe.fast_weights, recipe.wandb, recipe.resume, recipe.steps) == (None, None, True, 3)


def test_extends_and_paths_beside_the_recipe(plain, tmp_path):
    (tmp_path / "a.txt").write_text("text")
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/child.yaml").write_text("extends: ../plain.yaml\ndata: {length: 64}\nfast_weights: null")
    recipe = read_recipe(tmp_path / "inner/child.yaml")
    assert (recipe.data.sources[0].path, recipe.data.length) == (str(tmp_path / "a.txt"), 64)
    assert (recipe.fast_weights, recipe.learning_rate) == (None, 5e-6)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("learning_rat=1", "no setting `learning_rat`. Did you mean `learning_rate`"),
        ("lr=1e-3", "Did you mean `learning_rate`"),
        ("chunk=8", "Did you mean `fast_weights.chunk`"),
        ("fast_weight.chunk=8", "Did you mean `fast_weights`"),
        ("data.sources=[{path: a, colum: b}]", r"Did you mean `data.sources.0.column`"),
        ("steps=1.5", r"plain.yaml' with its overrides: `steps` must be a valid integer; got '1.5'"),
        ("steps=true", "`steps` must be a valid integer"),
        ("batch_size=0", "`batch_size` must be greater than or equal to 1"),
        ("learning_rate=nan", "must be a finite number"),
        ("learning_rate=", "must be a valid number; got None"),
        ("engine=zero4", "`engine` must be 'auto', 'ddp'"),
        ("model=a/b", "`model` must hold keys, such as `model.base`"),
        ("mode=scratch", "needs `model.architecture`"),
        ("lora.rank=4", "trains all weights"),
        ("data.sources=[]", "names no data"),
        ("data.sources.3.weight=1", "is a list of 1"),
        ("data.sources.0.weight=0", "`data.sources.0.weight` must be greater than 0"),
        ("extend=a.yaml", "Did you mean `extends`"),
        ("data.length=" + "9" * 300, r"`data.length` must be less than or equal to 4194304; got '9{9,20}\.\.\.9+'\.$"),
        ("steps=1e400", "`steps` must be a finite number"),
        ("steps=" + "[" * 99, "`steps` is nested more than 16 deep"),
        ("decay_ratio=0", "`decay_ratio` must be greater than 0"),
        ("data.sources=[a,[b]]", "`data.sources.1` must hold keys"),
        ("seed", "key=value"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_setting_is_named(plain, override, message):
    with pytest.raises(ttt.ConfigError, match=message):
        read_recipe(plain, [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN + "steps: 5", "line 8: `steps` is given twice"),
        (PLAIN + "lora:\n\trank: 4", "line 9: .*indent with spaces"),
        (PLAIN + "seed: !!python/name:len", "line 8: could not determine a constructor"),
        (PLAIN + "extends: plain.yaml", "extends itself"),
        ("- a", "holds no settings"),
        ("steps: 1", "plain.yaml': `mode` is missing"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_named(plain, text, message):
    plain.write_text(text, encoding="utf-8")
    with pytest.raises(ttt.ConfigError, match=message):
        read_recipe(plain)


@pytest.mark.parametrize("name", RECIPES)
def test_every_recipe_passes_a_dry_run(offline, name):
    plan = dry_run(read_recipe(ROOT / "configs" / f"{name}.yaml"))
    assert 0 < plan["trained_parameters"] <= plan["parameters"]
    assert 0 < plan["memory_gb"]["total"] < (24 if plan["ranks"] == 1 else 80)
    assert (plan["fast_weights"] is None) == name.endswith("baseline")
    assert plan["data"] or any("data was not checked" in note for note in plan["notes"])


@pytest.mark.parametrize("name", [name for name in RECIPES if name != "tiny-recall"])
def test_every_recipe_takes_two_steps_when_scaled_down(tmp_path, name):
    """Only sizes and the machine change. The depth, the layers, the rope, the mode and the optimiser stay."""
    path = ROOT / "configs" / f"{name}.yaml"
    full, small = read_recipe(path), SMALL | {"vocab_size": 260}
    data = write_jsonl(tmp_path / "a.jsonl", documents(30, 40, 90))
    overrides = [f"output_dir={tmp_path / 'run'}", "steps=2", "batch_size=1", "warmup=0", "log_every=1", "engine=auto"]
    overrides += [f"data={{sources: {data}, length: 32, min_length: 16, held_out_rows: 1}}", "device=cpu"]
    if full.fast_weights:
        overrides += [f"fast_weights={{chunk: {min(max(full.fast_weights.chunk // 128, 4), 16)}, fit_tokens: 64}}"]
    if full.mode == "scratch":
        overrides += ["model.tokenizer=bytes", f"model.config={json.dumps(small | {'sliding_window': 8})}"]
    else:
        keys = AutoConfig.from_pretrained(full.model.architecture).to_diff_dict() | small
        overrides += [f"model.base={save(stock(keys.pop('model_type'), **keys), tmp_path / 'base')}"]
    result = train(read_recipe(path, overrides))
    steps = records(tmp_path / "run")
    assert [record["step"] for record in steps] == [1, 2]
    assert all(0 < record["loss"] < 20 and record["grad_norm"] > 0 for record in steps)
    assert ttt.is_patched(ttt.load(result["checkpoint"])) == bool(full.fast_weights)
    if full.fast_weights:
        assert list(steps[1]["delta_ratio"]) == [str(layer) for layer in full.fast_weights.layers]
        assert all(steps[1]["delta_ratio"].values())


def test_the_estimate_counts_parameters_and_follows_the_engine(offline):
    recipe = read_recipe(ROOT / "configs/qwen3-8b.yaml")
    plans = {engine: dry_run(replace(recipe, engine=engine), 8) for engine in ("ddp", "zero2", "zero3")}
    assert plans["ddp"]["parameters"] == 8_190_735_360 + 6 * (4096 * 4096 + 4096 * 5)
    assert plans["ddp"]["memory_gb"]["optimizer"] == pytest.approx(8 * plans["ddp"]["parameters"] / 1e9, abs=1e-3)
    ddp, zero2, zero3 = (plan["memory_gb"]["total"] for plan in plans.values())
    assert ddp > zero2 > zero3 > dry_run(replace(recipe, engine="zero3", context_parallel=4), 8)["memory_gb"]["total"]


@pytest.mark.parametrize(("ranks", "accumulation"), [(1, 2), (2, 1), (8, 1)])
def test_a_micro_batch_shrinks_to_a_ranks_share(ranks, accumulation):
    recipe = read_recipe(ROOT / "configs/tiny-recall.yaml", ["micro_batch_size=16", "steps=1"])
    assert dry_run(recipe, ranks)["accumulation"] == accumulation
    with pytest.raises(ttt.ConfigError, match="must be a multiple of the 64 rows"):
        dry_run(recipe, 64)


def test_a_dry_run_reads_no_weights_and_writes_nothing(recipe, tmp_path):
    base = save(stock(), tmp_path / "base")
    (base / "model.safetensors").unlink()
    plan = dry_run(recipe(f"model.base={base}"))
    assert 0.5 < plan["data"]["after_chunk"] < 0.9
    assert (plan["notes"], (tmp_path / "run").exists()) == ([], False)


@pytest.mark.parametrize("run", [dry_run, train])
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.length=4", "no longer than one chunk"),
        ("fast_weights.layers=[1]", r"trained for layers \[0, 2\]"),
        ("fast_weights.layers=[7]", "this model has 3 layers"),
        ("model.config.hiden_size=8", "Did you mean `model.config.hidden_size`"),
        ("model.config.hidden_size=wide", "config is not valid"),
        ("model.config.hidden_size=-4", "`hidden_size` must be greater than or equal to 1"),
        ("model.config.num_key_value_heads=3", r"`num_key_value_heads` \(3\) must divide its 4"),
        ("model.config.hidden_act=gleu", "names 'gleu'"),
        ("model.config.rope_parameters.rope_type=yarm", "'yarm'"),
        ("model.config.rope_parameters.rope_thta=5", "Did you mean `model.config.rope_parameters.rope_theta`"),
        ("model.config.vocab_size=100", "tokenizer has 260 tokens"),
        ("model.base=/no/such/folder", "not a folder"),
        ("data.sources=absent.txt", "no file 'absent.txt'"),
    ],
)
def test_what_does_not_fit_is_refused_before_anything_is_written(recipe, tmp_path, run, override, message):
    with pytest.raises(ttt.TTTError, match=message):
        run(recipe(override))
    assert not (tmp_path / "run").exists()


def test_a_window_needs_rotary_frequencies_that_stay_the_same(recipe):
    settings = "window=3", "model.config.rope_parameters={rope_type: dynamic, factor: 2.0}"
    assert dry_run(recipe(*settings))["notes"] == []
    with pytest.raises(ttt.ConfigError, match="rotary frequencies change"):
        dry_run(recipe(*settings, "model.config.max_position_embeddings=16"))


def test_a_misspelt_key_in_an_architecture(tmp_path):
    keys = json.loads((ROOT / "models/tiny.json").read_text()) | {"torch_dtype": "float32", "rope_scaling": None}
    recipe = read_recipe(ROOT / "configs/tiny-recall.yaml", [f"model.architecture={tmp_path / 'a.json'}", "steps=1"])
    (tmp_path / "a.json").write_text(json.dumps(keys))
    assert dry_run(recipe)["parameters"] == 86_848
    (tmp_path / "a.json").write_text(json.dumps(keys).replace("intermediate", "intermedate"))
    with pytest.raises(ttt.ConfigError, match=r"`intermedate_size`\. Did you mean `intermediate_size`"):
        dry_run(recipe)


@pytest.mark.filterwarnings("ignore:No held-out token")
def test_documents_no_longer_than_a_chunk(recipe, tmp_path):
    short = documents(200, 3, 7)
    settings = "fast_weights.chunk=8", f"data.sources={write_jsonl(tmp_path / 'a.jsonl', short)}"
    for run in (dry_run, train):
        with pytest.raises(ttt.InputError, match=r"none \(0%\) follows a complete chunk.*data.min_length=16"):
            run(recipe(*settings))
    write_jsonl(tmp_path / "a.jsonl", short + documents(8, 20, 23))
    with pytest.warns(ttt.TTTWarning, match=r"Only \d+\.\d% of the tokens"):
        assert dry_run(recipe(*settings, "steps=100"))["data"]["after_chunk"] < 0.15
    assert dry_run(recipe(*settings, "data.min_length=16"))["data"]["after_chunk"] > 0.4
