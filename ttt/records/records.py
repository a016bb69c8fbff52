"""Records: for each span of a text, keys and values whose Δ makes the model say that span.

A key is the record layer's activation at a token; its value is the direction that raises the next
token's logit. The clean model reads each span alone, so a record depends on nothing but its own span.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import psutil
import safetensors.torch
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ttt.errors import InputError
from ttt.modeling.hooks import Probe, probing
from ttt.modeling.patching import device_of
from ttt.modeling.prior import Prior
from ttt.records.lexicon import Lexicon, record_layer
from ttt.records.packing import Packed, pack_directions, unpack_directions
from ttt.records.spans import split_spans
from ttt.records.words import is_personal, words_of
from ttt.rules import ridge
from ttt.rules.delta import Factors, require_finite
from ttt.tokens import AS_TEXT, plain_ids, tokenize

_BATCH_TOKENS = {False: 1024, True: 16384}  # on a CPU, and on a GPU
_KEY_DAMPING, _RIDGE = 0.1, 0.02
_ENDING = 0.6  # at full strength, an end token's direction can bring up untrained tokens that lie beside it


@dataclass(frozen=True)
class Records:
    """Consecutive spans, n tokens in all. One span alone is also a `Records`."""

    keys: Tensor | Packed  # [n, 2, f]: at each token, on a first reading and on a repetition
    values: Tensor  # [n, d] fp16: each token's own unit direction; a key leads to the next token's
    rarities: Tensor  # [n] fp16: a word's rarity at its first token, else 0
    lengths: Tensor  # [spans]
    named: Tensor  # [spans] bool: the span has a name
    personal: Tensor  # [spans] bool: it speaks of its teller

    @property
    def quantised(self) -> bool:
        return isinstance(self.keys, Packed)

    def nbytes(self) -> int:
        keys = (self.keys.bits, self.keys.scales) if isinstance(self.keys, Packed) else (self.keys,)
        return sum(tensor.nbytes for tensor in (*keys, self.values, self.rarities))

    def span(self, index: int) -> "Records":
        start = int(self.lengths[:index].sum())
        rows, one = slice(start, start + int(self.lengths[index])), slice(index, index + 1)
        tokens = self.keys[rows], self.values[rows], self.rarities[rows]
        return Records(*tokens, self.lengths[one], self.named[one], self.personal[one])

    def spans(self, indices: Sequence[int]) -> list["Records"]:
        return [self.span(index) for index in indices]

    def to_bytes(self) -> bytes:
        tensors = dict(vars(self))
        if isinstance(keys := tensors["keys"], Packed):
            del tensors["keys"]
            tensors |= {"key_bits": keys.bits, "key_scales": keys.scales, "values": pack_directions(self.values)}
        return safetensors.torch.save(tensors)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Records":
        tensors: dict[str, Any] = safetensors.torch.load(data)
        if "key_bits" in tensors:
            tensors["keys"] = Packed(tensors.pop("key_bits"), tensors.pop("key_scales"))
            tensors["values"] = unpack_directions(tensors["values"])
        return cls(**tensors)


@dataclass(frozen=True)
class Spelt:
    """What a span's record holds that takes no pass of the model."""

    ids: list[int]
    rarities: list[float]
    named: bool
    personal: bool


def spans_of(text: str) -> list[str]:
    """The text's distinct spans. The space makes a first word tokenise as it does inside a sentence."""
    return [f" {span}" for span in dict.fromkeys(split_spans(text))]


class Recorder:
    """Writes a model's records, and turns them into Δ. Call it inside `own_pass`."""

    def __init__(self, lm: Any, tokenizer: Any, prior: Prior, lexicon: Lexicon) -> None:
        self.lm, self.tokenizer, self.prior, self.lexicon = lm, tokenizer, prior, lexicon
        self.layer = record_layer(lm)
        self.device = device_of(lm.model.layers[self.layer].mlp)

    @property
    def inverse(self) -> Tensor:
        """P, the metric in which keys are compared and solved for."""
        return self.prior.inverse(self.layer, 1.0, _KEY_DAMPING, self.device)

    def keys_of(self, rows: list[list[int]]) -> Tensor:
        """The clean model's keys [rows, longest, f]. Padding comes last, so no real token sees it."""
        ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
        with probing(Probe(watch=(self.layer,), stop_after=self.layer)) as probe:
            self.lm.model(input_ids=ids.to(device_of(self.lm.get_input_embeddings())), use_cache=False)
        return probe.keys[self.layer]

    def write(self, text: str, *, quantised: bool = True) -> Records:
        spelt = self.spell(spans_of(text))
        config, total = self.lm.config, sum(len(span.ids) for span in spelt)
        _require_room(total * 2 * (2 * config.intermediate_size + config.hidden_size))
        return self.assemble(spelt, self.read_twice([span.ids for span in spelt]), quantised=quantised)

    def spell(self, spans: list[str]) -> list[Spelt]:
        encoded, spelt = tokenize(self.tokenizer, spans, **AS_TEXT, return_offsets_mapping=True), []
        parsed = words_of(spans, self.tokenizer, self.lexicon.rarity)
        for span, ids, offsets, words in zip(
            spans, encoded["input_ids"], encoded["offset_mapping"], parsed, strict=True
        ):
            rarities, ends = [0.0] * len(ids), [end for _, end in offsets]
            for word in words:  # a word begins with the space before it, which may be a token of its own
                first = bisect_right(ends, word.start - (span[word.start - 1] == " "))
                rarities[min(first, len(ids) - 1)] = word.rarity
            named = any(word.is_name and not span[word.start].isdigit() for word in words)
            spelt.append(Spelt(ids, rarities, named, is_personal(span)))
        return spelt

    def read_twice(self, rows: list[list[int]]) -> Tensor:
        """The spans' keys [n, 2, f]. Words that the prompt also has are being copied, as on a repetition."""
        line = plain_ids(self.tokenizer, "\n")
        lead = tokenize(self.tokenizer, "\n")["input_ids"]  # with a start token, if the model uses one
        lengths = [len(row) for row in rows]
        keys = torch.empty(sum(lengths), 2, self.lm.config.intermediate_size, dtype=torch.bfloat16)
        places, order = keys.split(lengths), sorted(range(len(rows)), key=lambda index: -lengths[index])
        while order:
            count = max(_BATCH_TOKENS[self.device.type == "cuda"] // (2 * lengths[order[0]]), 1)
            batch, order = order[:count], order[count:]
            found = self.keys_of([lead + rows[i] + line + rows[i] for i in batch])[:, len(lead) :]
            for index, read in zip(batch, found.to("cpu", keys.dtype), strict=True):
                n = lengths[index]
                places[index].copy_(torch.stack([read[:n], read[n + len(line) : 2 * n + len(line)]], 1))
        require_finite(self.layer, keys)
        return keys

    def assemble(self, spelt: Sequence[Spelt], keys: Tensor, *, quantised: bool = True) -> Records:
        """The records of these spans, with the `keys` that `read_twice` gave."""
        quantised &= Packed.holds(keys.shape[-1])
        ids, places = torch.tensor([token for span in spelt for token in span.ids]).unique(return_inverse=True)
        values = torch.cat([self.lexicon.directions(self.lm, part).half() for part in ids.split(8192)])
        return Records(
            Packed.of(keys) if quantised else keys,
            (unpack_directions(pack_directions(values)) if quantised else values)[places],
            torch.tensor([rarity for span in spelt for rarity in span.rarities], dtype=torch.float16),
            torch.tensor([len(span.ids) for span in spelt]),
            torch.tensor([span.named for span in spelt]),
            torch.tensor([span.personal for span in spelt]),
        )

    def delta(self, span: Records, cue: Tensor, first: int, ending: int | None) -> Factors:
        """The Δ that leads from the key `cue` [f] to the span's token `first`, and on from there.

        After the span comes the token `ending`, or with None whatever the model would say.
        """
        keys, values = self._pairs(span, first, ending)
        keys = torch.cat([cue.to(keys)[None], keys])
        values = torch.cat([span.values[first].to(values)[None], values])
        return ridge.fit_factors(keys, self.lexicon.strength.item() * values, self.inverse, _RIDGE)

    def merged(self, writes: list[Records]) -> Tensor:
        """One Δ for all spans: the ridge regression of all values on all keys."""
        moment: Any = self.prior.keys[self.layer].to(self.device, copy=True)  # one token's worth of prior
        moment.diagonal().add_(_KEY_DAMPING * moment.diagonal().mean())
        cross: Any = 0
        for records in writes:
            pairs = (self._pairs(records.span(i), 0, None) for i in range(len(records.lengths)))
            for keys, values in _batched(pairs):
                moment, cross = torch.addmm(moment, keys.mT, keys), cross + keys.mT @ values
        return self.lexicon.strength.item() * torch.linalg.solve(moment, cross).mT.contiguous()

    def _pairs(self, span: Records, first: int, ending: int | None) -> tuple[Tensor, Tensor]:
        last = torch.zeros_like(span.values[:1])
        if ending is not None:
            last = _ENDING * self.lexicon.directions(self.lm, torch.tensor([ending]))
        following = torch.cat([span.values[first + 1 :].float(), last.float()]).to(self.device)
        return span.keys[first:].flatten(0, 1).to(self.device).float(), following.repeat_interleave(2, 0)


def _batched(pairs: Iterator[tuple[Tensor, Tensor]]) -> Iterator[tuple[Tensor, ...]]:
    """Keys and values of consecutive spans, joined into larger products."""
    while batch := list(islice(pairs, 64)):
        yield tuple(torch.cat(part) for part in zip(*batch, strict=True))


def _require_room(size: int) -> None:
    if 3 * size > psutil.virtual_memory().available:  # the tensors, their file's bytes, and a copy to answer from
        raise InputError(
            f"This text's records would take {size / 1e9:.1f} GB, and three times that while they are "
            "written, which is more than the free memory. Remember less of it, or use `read`."
        )
