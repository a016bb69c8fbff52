"""A task that only the fast weights can do: recall pairs that attention can no longer reach."""

from typing import Any

import numpy as np

from ttt.modeling.parts import sliding_windows
from ttt.training.recipe import Recall, require
from ttt.training.rows import IGNORED, Batch

_KEYS, _VALUES, _FILLERS = range(8, 72), range(72, 136), range(136, 152)  # token ids; a guess is right 1 in 64


class RecallRows:
    """Rows of `k v k v …`, fillers, and the same pairs in another order. Only the repeated values are scored."""

    measure = "accuracy"

    def __init__(self, task: Recall, model_config: Any, held_out_rows: int, seed: int) -> None:
        _require_out_of_reach(task, model_config)
        self._task, self._seed, self._draws = task, seed, 0
        self.held_out = self._rows(held_out_rows, np.random.default_rng([seed, 1, 0]))

    def take(self, count: int) -> Batch:
        self._draws += 1
        return self._rows(count, np.random.default_rng([self._seed, 0, self._draws]))

    def state(self) -> dict[str, Any]:
        return {"draws": self._draws}

    def restore(self, state: dict[str, Any]) -> None:
        self._draws = state["draws"]

    def _rows(self, count: int, generator: np.random.Generator) -> Batch:
        task = self._task
        keys = generator.permuted(np.tile(_KEYS, (count, 1)), axis=1)[:, : task.pairs]
        pairs = np.stack([keys, generator.choice(_VALUES, keys.shape)], 2)  # [B, pairs, 2]
        asked = np.take_along_axis(pairs, generator.random((*keys.shape, 1)).argsort(1), 1)
        gap = generator.choice(_FILLERS, (count, task.gap))
        ids = np.concatenate([pairs.reshape(count, -1), gap, asked.reshape(count, -1)], 1)
        labels = np.full_like(ids, IGNORED)
        labels[:, -2 * task.pairs :: 2] = asked[:, :, 1]
        return Batch.of(list(np.stack([ids, labels, np.broadcast_to(np.arange(task.length), ids.shape)], 1)))


def _require_out_of_reach(task: Recall, config: Any) -> None:
    require(task.pairs <= len(_KEYS), f"`data.recall.pairs` must be at most {len(_KEYS)}; got {task.pairs}.")
    require(config.vocab_size >= _FILLERS.stop, f"`data.recall` needs a vocabulary of at least {_FILLERS.stop}.")
    require(
        all(sliding_windows(config)),
        "With full attention in any layer, `data.recall` would not test the fast weights. "
        "Use an architecture with a sliding window in every layer, such as models/tiny.json.",
    )
    reach = config.num_hidden_layers * (config.sliding_window - 1)
    require(
        task.gap >= reach,
        f"Through all layers attention reaches {reach} tokens back, across `data.recall.gap` ({task.gap}). "
        f"Make the gap at least {reach}.",
    )
