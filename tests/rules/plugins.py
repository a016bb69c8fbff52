"""Rules as a user would write them. This file is also loaded with --plugin."""

from dataclasses import dataclass

import torch

import ttt


@ttt.register_rule("step")
@dataclass(frozen=True)
class Step(ttt.Rule):
    """It needs gradients, and keeps a state of its own."""

    beta: float = 0.5
    needs = ("gradients",)
    default_chunk, default_lr = 4, 0.02

    def write(self, state, chunk):
        velocity = self.beta * state.get("step.velocity", 0) - chunk.gradients.mT @ chunk.keys
        return {"delta": state["delta"] + chunk.lr * velocity, "step.velocity": velocity.mT.clone().mT}


@ttt.register_rule("hebb")
@dataclass(frozen=True)
class Hebb(ttt.Rule):
    """It needs only a forward pass, and counts its tokens."""

    decay: float = 0.9
    default_chunk, default_lr = 4, 0.05

    def write(self, state, chunk):
        delta = self.decay * state["delta"] + chunk.lr * chunk.embeddings.mT @ chunk.keys
        return {"delta": delta, "again": delta, "tokens": state.get("tokens", torch.tensor(0)) + len(chunk.keys)}


@ttt.register_rule("mapped")
@dataclass(frozen=True)
class Mapped(ttt.Rule):
    """It is trained, and its write depends on its state, its position and all that a chunk holds."""

    default_chunk, default_lr = 4, 0.01

    def modules(self, model_config):
        return {"map": torch.nn.Linear(model_config.hidden_size, model_config.hidden_size)}

    def write(self, state, chunk):
        values = chunk.modules["map"](chunk.inputs + chunk.embeddings) - chunk.outputs + chunk.keys @ chunk.weight.mT
        total = state.get("total", 0) + values.mT @ chunk.keys
        return {"delta": chunk.lr * total / (1 + chunk.position / 100), "total": total}
