"""Closed-form distillation of a text into every `down_proj`.

The teacher is the model with the text in its prompt, and the student is the model without. Both read the same
probes. From the bottom layer up, one ridge regression moves the student's hidden states to the teacher's.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from ttt.documents.prior import DocumentPrior
from ttt.documents.probes import Template, probes
from ttt.documents.section import RANK, Section, rounded
from ttt.documents.solving import reduced_rank_ridge
from ttt.errors import NonFiniteWriteError
from ttt.modeling.layerwise import LayerwisePass, plain_mode
from ttt.rules.delta import Factors

VERSION = 1  # stored with each write: raise it when the same text would give another Δ
STRENGTH = 1000.0  # the prior counts as this many tokens of other text


@dataclass(frozen=True)
class Absorber:
    """Turns text into Δ for one model. It always starts from the clean model, and leaves the model as it is."""

    lm: Any
    tokenizer: Any
    prior: DocumentPrior

    def section(self, text: str) -> Section:
        """The Δ for one of the texts that `split` gives."""
        return Section.of(self.distil([text], RANK, STRENGTH))

    def distil(
        self, texts: Sequence[str], rank: int, strength: float, on_layer: Callable[[], None] = lambda: None
    ) -> dict[int, Factors]:
        """One Δ for all of `texts`. Each has a teacher of its own."""
        template, deltas = Template(self.tokenizer), {}
        with plain_mode(self.lm):
            pairs = [self._passes(template, text) for text in texts]
            for layer in range(self.lm.config.num_hidden_layers):
                deltas[layer] = self._solve(layer, pairs, rank, strength)
                on_layer()
        return deltas

    def _passes(self, template: Template, text: str) -> tuple[LayerwisePass, LayerwisePass]:
        rows = [template.exchange(*probe) for probe in probes(text)]
        teacher = LayerwisePass(self.lm, template.before + template.text(f"{text}\n\n"), rows)
        return teacher, LayerwisePass(self.lm, template.before, rows)

    def _solve(
        self, layer: int, pairs: list[tuple[LayerwisePass, LayerwisePass]], rank: int, strength: float
    ) -> Factors:
        """Advance every pass by this layer, and leave the students as they are with its Δ."""
        keys, gaps = [], []
        for teacher, student in pairs:
            teacher.advance(layer)
            keys.append(student.advance(layer))
            gap = teacher.hidden[teacher.opening :].float() - student.hidden[student.opening :].float()
            gaps.append(F.pad(gap, (0, 0, student.opening, 0)))  # the opening holds attention's sinks: keep it still
        white = torch.cat([self.prior.whiten(layer, each) for each in keys])
        solved = reduced_rank_ridge(white, torch.cat(gaps), strength, rank)
        delta = rounded(Factors(solved.values, self.prior.for_raw_keys(layer, solved.keys)))
        if not (delta.values.isfinite().all() and delta.keys.isfinite().all()):
            raise NonFiniteWriteError(
                f"The solve at layer {layer} was not finite, so nothing was absorbed. "
                "Use bfloat16 or float32 in place of float16, or check the weights for NaN."
            )
        for (_, student), each in zip(pairs, keys, strict=True):
            student.hidden = (student.hidden + delta.read(each)).to(student.hidden.dtype)
        return delta
