"""Hold a rule to its contract, at each write and ahead of time."""

import random
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import pairwise, zip_longest
from typing import Any, NoReturn

import numpy
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import LlamaConfig

from ttt.config import TTTConfig
from ttt.errors import NonFiniteWriteError, RuleError
from ttt.rules.arithmetic import Nonlinear, require_finite
from ttt.rules.base import READ, Chunk, Head, Rule, State
from ttt.rules.prior import Prior
from ttt.rules.registry import require_rule
from ttt.rules.state import Blocks, new_tensors, tensors_in

_TOKEN_FIELDS = ("keys", "inputs", "outputs", "embeddings")
# torch's names for what changes the entries of its first argument: `add_`, `add_.Tensor`, `__setitem__`, `__ior__`.
_IN_PLACE = re.compile(r"(?!requires_grad_|detach_).*[^_]_(\..+)?|__(setitem|i(?!nt|ndex|nvert|ter).+)__")


def checked_write(
    rule: Rule, state: State | None, chunk: Chunk, prior: Prior | None = None, *, repeat: bool = False
) -> State:
    """`rule.write`, from the start if `state` is None. `state` and the model stay as they are, though it is not copied.

    A write that drew random numbers is repeated, to see whether it depends on them. The caller checks that
    the result's `new_tensors` are finite.
    """
    generators, before = _generators(chunk.keys.device), state or {}
    written = _write(rule, state, chunk, prior)
    if repeat or (not torch.is_grad_enabled() and generators != _generators(chunk.keys.device)):
        again = _write(rule, state, chunk, prior)
        if written.keys() != again.keys() or not _same(new_tensors(written, before), new_tensors(again, before)):
            raise _broken(
                rule,
                "is not repeatable: the same state and chunk gave two results, so its reads could not be replayed "
                "or exactly forgotten. Keep what it remembers in `state`, and seed its own generator from `chunk`",
            )
    if repeat or written.keys() != before.keys():  # not at every write: a read may search a long text
        _check_read(rule, written, chunk.keys[-2:])
    return written


class _Guard(TorchFunctionMode):
    """Inside this block, a call that would change a lent tensor in place is refused before it runs.

    Compiled code makes no such calls. Its changes are found when the block ends, by the tensors' versions.
    """

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._lent: list[tuple[str, Tensor | Blocks, int]] = []

    def lend(self, name: str, value: Any) -> Any:
        self._lent.append((name, value, _edits(value)))
        return value

    def refuse(self, name: str) -> NoReturn:
        raise _broken(self._rule, f"changed its input `{name}` in place. Return a new dict of new tensors")

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        for name, value, edits in self._lent:
            if _edits(value) != edits:
                self.refuse(name)

    def _name(self, target: object) -> str | None:
        """What was lent with the same memory, if anything was."""
        if not isinstance(target, Tensor) or target.layout != torch.strided:
            return None
        memory, lent = target.untyped_storage(), ((name, t) for name, value, _ in self._lent for t in tensors_in(value))
        return next((name for name, tensor in lent if tensor.untyped_storage() is memory), None)

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs, called = kwargs or {}, getattr(function, "__name__", "")
        first = next(iter((*args, *kwargs.values())), None)
        changed = first if kwargs.get("inplace") or _IN_PLACE.fullmatch(called) else kwargs.get("out")
        for target in changed if isinstance(changed, list | tuple) else [changed]:
            if name := self._name(target):
                self.refuse(name)
        if called in ("numpy", "__array__") and self._name(first):  # what numpy does cannot be seen from here
            args = (args[0].clone(), *args[1:])
        return function(*args, **kwargs)


def _guarding(rule: Rule, state: State) -> _Guard:
    guard = _Guard(rule)
    for key, value in state.items():
        guard.lend(f'state["{key}"]', value)
    return guard


def _write(rule: Rule, state: State | None, chunk: Chunk, prior: Prior | None) -> State:
    guard, asked, read_weight = _Guard(rule), dict(chunk.asked), chunk.read_weight
    for name, tensor in ({name: getattr(chunk, name) for name in _TOKEN_FIELDS} | asked).items():
        if isinstance(tensor, Tensor):
            guard.lend(f"chunk.{name}", tensor)
    if prior is not None:
        asked["prior"] = prior.at(chunk.layer, chunk.keys.device, partial(guard.lend, "chunk.prior"))
    # A copy of W₀ is aligned in memory whatever file the model lies in, and products round by that.
    chunk = replace(chunk, read_weight=lambda: guard.lend("chunk.weight", read_weight().clone()), asked=asked)
    if state is None:
        with guard:
            state = _checked_state(rule, "start", rule.start(chunk), chunk)
    # Views, so that a rule may mark one for a gradient of its own.
    own = {key: guard.lend(f'state["{key}"]', t[...] if isinstance(t, Tensor) else t) for key, t in state.items()}
    with guard:
        written = rule.write(given := dict(own), chunk)
    for key in sorted(own.keys() | given.keys()):
        if own.get(key) is not given.get(key):
            guard.refuse(f'state["{key}"]')
    written = _checked_state(rule, "write", written, chunk)
    return {key: state[key] if value is own.get(key) else value for key, value in written.items()}


def _checked_state(rule: Rule, method: str, state: Any, chunk: Chunk) -> State:
    items = list(state.items()) if isinstance(state, Mapping) else []
    if not items or "delta" not in state or not all(_is_entry(key, value) for key, value in items):
        found = {key: type(value).__name__ for key, value in items}
        raise _broken(rule, f'must return a dict of tensors with "delta" from `{method}`; got {found or type(state)}')
    delta, shape = state["delta"], [chunk.outputs.shape[1], chunk.keys.shape[1]]
    if list(delta.shape) != shape:
        raise _broken(rule, f'returned a "delta" of the wrong shape, {list(delta.shape)}. It must be [d, f], {shape}')
    if delta.dtype not in (torch.float32, torch.float64):
        raise _broken(rule, f'returned a "delta" of type {delta.dtype}. It must be float32')
    return {key: _as_if_loaded(t.to(chunk.keys.device)) if isinstance(t, Tensor) else t for key, t in items}


def _is_entry(key: object, value: object) -> bool:
    return isinstance(key, str) and isinstance(value, Tensor if key == "delta" else Tensor | Blocks)


def _check_read(rule: Rule, state: State, keys: Tensor) -> None:
    if not isinstance(own := rule.in_force(state), Nonlinear) or own.more is None:
        return
    guard, shape = _guarding(rule, state), (len(keys), len(own.delta))
    try:
        with guard:
            found = own.more(guard.lend("keys", keys))
    except KeyError as error:
        raise _broken(rule, f'looked for {error} in `read`, which gets only keys that begin with "{READ}"') from error
    if not isinstance(found, Tensor) or found.shape != shape or not found.isfinite().all():
        raise _broken(rule, f"must return a finite tensor [n, d] from `read`, here {list(shape)}")


def checked_modules(rule: Rule, model_config: Any) -> dict[str, nn.Module]:
    modules = rule.modules(model_config)
    if not isinstance(modules, dict) or not all(isinstance(module, nn.Module) for module in modules.values()):
        raise _broken(rule, "must return a dict of `nn.Module`s from `modules`. Put a bare parameter inside one")
    return modules


def _as_if_loaded(tensor: Tensor) -> Tensor:
    """Products round by their operands' layout, so a state must lie in memory as it will after it is stored."""
    memory = tensor.untyped_storage()  # numpy's is not resizable
    is_plain = tensor.is_contiguous() and memory.nbytes() == tensor.nbytes and memory.resizable()
    return tensor if is_plain else tensor.clone(memory_format=torch.contiguous_format)


def _edits(value: Tensor | Blocks) -> int:
    return value._version if isinstance(value, Tensor) and not value.is_inference() else 0


def _same(first: Iterable[Tensor], second: Iterable[Tensor]) -> bool:
    pairs = zip_longest(first, second, fillvalue=torch.empty(0))
    return all(a.shape == b.shape and a.isclose(b.to(a), 0, 0, equal_nan=True).all() for a, b in pairs)


def _generators(device: torch.device) -> list[object]:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    legacy: Any = numpy.random.get_state()
    return [*(state.numpy().tobytes() for state in states), random.getstate(), legacy[1].tobytes(), legacy[2]]


def _broken(rule: Rule, fault: str) -> RuleError:
    return RuleError(f"The rule {rule.name or type(rule).__name__!r} {fault}. Nothing was written.")


def check_rule(rule: Rule | type[Rule] | TTTConfig | str) -> None:
    """Write a few random chunks with a rule: an instance, a class, a name or a config. It needs no model.

    It raises `RuleError` if a write changes its inputs, is not repeatable, or returns a wrong shape
    or something not finite, and says which. A `recall` must also give the same for a text in pieces as for the whole.
    """
    config = TTTConfig(rule) if isinstance(rule, str) else rule
    found: Any = config.make_rule() if isinstance(config, TTTConfig) else config
    require_rule(found if isinstance(found, type) else type(found))
    found = found() if isinstance(found, type) else found
    d, f, size = 96, 272, 80  # all different, so that a transposed tensor shows
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    with torch.random.fork_rng([]):
        modules = checked_modules(found, LlamaConfig(hidden_size=d, intermediate_size=f, num_attention_heads=4))
    moments = ({1: rows.mT @ rows / len(rows)} for rows in (draw(2 * f, f), draw(2 * d, d)))
    prior = Prior(next(moments), next(moments), torch.ones(size)) if "prior" in found.needs else None
    lr = config.lr if isinstance(config, TTTConfig) else found.default_lr
    state, weight, table = None, draw(d, f), draw(size, d)
    head = Head(table.__getitem__, table.__getitem__, lambda hidden: hidden @ table.mT)
    with torch.inference_mode(False), torch.no_grad():
        for parameter in (parameter for module in modules.values() for parameter in module.parameters()):
            parameter.add_(0.1 * draw(parameter.shape))  # untrained, they may make every write zero
        for number, n in enumerate([size, size, size, *([] if found.whole_chunks else [3, 1])]):
            asked: dict[str, Any] = {"gradients": draw(n, d), "entropy": draw(n).abs(), "losses": draw(n).abs()}
            asked = asked if "gradients" in found.needs else {}
            if "predictions" in found.needs:
                asked |= {"hidden": draw(n, d), "ids": torch.arange(n), "labels": torch.arange(n).roll(-1)}
                asked |= {"head": head, "seen": 0}
            seen = draw(n, f), draw(n, d), draw(n, d), draw(n, d)
            chunk = Chunk(*seen, lr, 1, number * size, {1: 0.5}, weight.clone, modules, asked)
            state = _tried(found, state, chunk, prior)
        if state and isinstance(own := found.in_force(state), Nonlinear) and own.recall:
            asked = {"hidden": draw(size, d), "ids": torch.arange(size), "head": head, "seen": 0}
            asked |= {"prior": prior.at(1, weight.device)} if prior else {}
            seen = draw(size, f), draw(size, d), draw(size, d), draw(size, d)
            _check_recall(found, state, own.recall, Chunk(*seen, lr, 1, 5 * size, {1: 0.5}, weight.clone, {}, asked))
    for method in filter(found.defines, ("read", "recall")):
        if state and not isinstance(found.in_force(state), Nonlinear):
            raise _broken(
                found, f'defines `{method}`, which is never called, as no key of its state begins with "{READ}"'
            )


def _tried(rule: Rule, state: State | None, chunk: Chunk, prior: Prior | None) -> State:
    given = [*new_tensors(state or {}, {}), *(getattr(chunk, name) for name in _TOKEN_FIELDS)]
    copies = [tensor.clone() for tensor in given]  # to find a change that the guard cannot see, such as a kernel's
    try:
        state = checked_write(rule, state, chunk, prior, repeat=True)
        require_finite(chunk.layer, *new_tensors(state, {}))
    except NonFiniteWriteError:
        raise _broken(rule, f"returned something not finite for a chunk of {len(chunk.keys)} tokens") from None
    except RuntimeError as error:
        shapes = f"keys {list(chunk.keys.shape)} and outputs {list(chunk.outputs.shape)}"
        raise _broken(rule, f"failed on {shapes}; check its shapes. {str(error).rstrip('.')}") from error
    if not _same(given, copies):
        raise _broken(rule, "changed its inputs in place. Return a new dict of new tensors")
    return state


def _check_recall(rule: Rule, state: State, recall: Callable[..., Any], chunk: Chunk) -> None:
    """One that looks ahead would score well on a given text, and could not do the same in a reply."""
    guard, (count, width) = _guarding(rule, state), chunk.outputs.shape

    def piece(begin: int, stop: int, wanted: int, carried: Any) -> tuple[Tensor, Any]:
        def cut(given: Mapping[str, Any]) -> dict[str, Any]:
            return {
                k: guard.lend(f"chunk.{k}", v[begin:stop]) if isinstance(v, Tensor) else v for k, v in given.items()
            }

        tokens, asked = cut({name: getattr(chunk, name) for name in _TOKEN_FIELDS}), cut(chunk.asked) | {"seen": begin}
        with guard:
            found = recall(replace(chunk, **tokens, position=chunk.position + begin, asked=asked), wanted, carried)
        match found:
            case (Tensor() as added, carried) if added.shape == (wanted, width) and added.isfinite().all():
                return added, carried
        raise _broken(rule, f"must return from `recall` a finite tensor {[wanted, width]} and what to carry on")

    whole, pieces, carried = piece(0, count, count, None)[0][3:], [], piece(0, 3, 0, None)[1]
    for begin, stop in pairwise([3, *range(count // 2, count + 1)]):
        added, carried = piece(begin, stop, stop - begin, carried)
        pieces.append(added)
    if (torch.cat(pieces) - whole).norm() > 0.01 * whole.norm():
        raise _broken(
            rule,
            "recalls one thing for a text in pieces and another for the whole. Let no token see a later one, and keep "
            "what `recall` needs of the earlier ones in `carried`",
        )
