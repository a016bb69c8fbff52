"""A rule of your own: a gradient step on whitened keys, with momentum.

ttt run examples/book.txt --plugin examples/own_rule.py --rule momentum
"""

from dataclasses import dataclass

import ttt


@ttt.register_rule("momentum")
@dataclass(frozen=True)
class Momentum(ttt.Rule):
    beta: float = 0.5  # a field is an option: --option beta=0.9

    needs = ("gradients", "prior")
    default_lr = 3e-4

    def write(self, state: dict, chunk: ttt.Chunk) -> dict:
        first = 2 if chunk.position == 0 else 0  # a text's first tokens have huge activations
        values = -chunk.gradients[first:] @ chunk.prior.metric()  # [n, d]
        keys = chunk.keys[first:] @ chunk.prior.inverse()  # [n, f]
        velocity = self.beta * state.get("velocity", 0) + (1 - self.beta) * values.mT @ keys
        return {"delta": state["delta"] + chunk.lr * velocity, "velocity": velocity}
