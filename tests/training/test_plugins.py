"""A user's own rule with modules, trained by `ttt train`."""

import pytest
import torch

import ttt
from tests.helpers import assert_identical, assert_match
from tests.training import workers
from tests.training.helpers import records, weights
from tests.training.ranks import launch
from tests.training.test_running import mean_loss, rows_of
from ttt.training import dry_run, train
from ttt.training.converting import convert

PLUGIN = """
from dataclasses import dataclass

import torch

import ttt


class Values(torch.nn.Linear):
    def __init__(self, width):
        super().__init__(width, width)
        self.register_buffer("signs", torch.randn(width).sign())

    def forward(self, inputs):
        return super().forward(inputs.to(self.weight) * self.signs.to(self.weight)).float()


@ttt.register_rule("gated")
@dataclass(frozen=True)
class Gated(ttt.Rule):
    decay: float = 1.0

    def modules(self, model_config):
        return {"values": Values(model_config.hidden_size)}

    def write(self, state, chunk):
        values = chunk.modules["values"](chunk.inputs) - chunk.keys @ state["delta"].mT
        return {"delta": self.decay * state["delta"] + chunk.lr * values.mT @ chunk.keys}
"""


@pytest.fixture
def own(recipe, stock_base, tmp_path):
    (tmp_path / "gated.py").write_text(PLUGIN)
    rule = f"plugin={tmp_path / 'gated.py'}", "fast_weights={rule: gated, lr: 0.04, options: {decay: 0.5}}"
    return lambda *more, **named: recipe(*rule, f"model.base={stock_base}", *more, **named)


@pytest.mark.parametrize("mode", ["continued", "fast_weights"])
def test_it_is_trained_saved_and_loaded(own, tmp_path, mode):
    chosen = own(f"mode={mode}")
    result, held_out = train(chosen), rows_of(chosen).held_out
    model, metrics = ttt.load(result["checkpoint"]), result["metrics"]
    assert (ttt.config_of(model).rule, ttt.config_of(model).options) == ("gated", {"decay": 0.5})
    assert abs(metrics["write_on"] - metrics["write_off"]) > 1e-3
    assert_match(mean_loss(model, held_out).item(), metrics["write_on"])
    name = "model.layers.0.mlp.ttt_values.weight"
    before, after = (weights(tmp_path / "run" / folder)[name] for folder in ("step-000002", "final"))
    assert not torch.equal(before, after)

    convert(result["checkpoint"], tmp_path / "whole")
    assert_identical(ttt.load(tmp_path / "whole").state_dict(), model.state_dict())
    further = own(f"model.base={tmp_path / 'whole'}", "fast_weights.rule=null", "steps=0", name="further")
    assert train(further)["metrics"]["write_on"] == pytest.approx(metrics["write_on"], abs=1e-5)


def test_two_ranks_under_fsdp2_match_one_process(own, tmp_path):
    train(own("steps=2", name="alone"))
    assert launch(workers.train, own("steps=2", "engine=fsdp2", "gradient_checkpointing=true")) == [0, 0]
    assert_match(*([[r["loss"], r["grad_norm"]] for r in records(tmp_path / name)] for name in ("run", "alone")))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("engine=zero3", "need a rule with a scan"),
        ("fast_weights.init=fit", "for the learned rule alone"),
        ("fast_weights.options.decy=1", "no option `decy`"),
    ],
)
def test_what_it_cannot_do_is_refused(own, setting, message):
    with pytest.raises(ttt.ConfigError, match=message):
        dry_run(own(setting))


def test_a_rule_with_no_modules_and_a_base_trained_for_another_are_refused(own, recipe, stock_base):
    with pytest.raises(ttt.ConfigError, match="ridge rule has no modules"):
        dry_run(recipe("fast_weights.rule=ridge", f"model.base={stock_base}"))
    with pytest.raises(ttt.ConfigError, match="by the learned rule"):
        dry_run(own(f"model.base={recipe().model.base}"))
