"""A rule is held to its contract, with no copy of its state."""

import pytest
import torch
import torch.nn.functional as F

import ttt
from tests.helpers import assert_identical, stock, tokens
from tests.rules import plugins
from tests.rules.conftest import own

pytestmark = pytest.mark.usefixtures("private_registry")


def written(delta):
    return {"delta": delta + 0.01}


FAULTS = {
    'changed its input `state\\["delta"\\]`': lambda state, chunk: {"delta": state["delta"].add_(1)},
    "changed its input `state": lambda state, chunk: state.update(written(state["delta"])) or state,
    "changed its input `chunk.keys`": lambda state, chunk: (chunk.keys.mul_(2), written(state["delta"]))[1],
    "changed its input `chunk.weight`": lambda state, chunk: written(chunk.weight.mul_(2)),
    "changed its input `chunk.prior`": lambda state, chunk: (chunk.prior.inverse().zero_(), state)[1],
    "not repeatable": lambda state, chunk: written(torch.rand_like(state["delta"])),
    "wrong shape": lambda state, chunk: written(state["delta"].mT),
    "must be float32": lambda state, chunk: written(state["delta"].half()),
    'dict of tensors with "delta"': lambda state, chunk: state["delta"],
    "'steps': 'int'": lambda state, chunk: state | {"steps": 1},
    "not finite": lambda state, chunk: state | {"scale": torch.tensor(torch.inf)},
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_write_is_named_and_changes_nothing(message):
    @ttt.register_rule("faulty")
    class Faulty(ttt.Rule):
        needs = ("prior",)

        def write(self, state, chunk):
            return FAULTS[message](state, chunk) if chunk.position else written(state["delta"])

    with pytest.raises(ttt.RuleError, match=message):
        ttt.check_rule(Faulty)
    stream = ttt.Stream(model := own("faulty", chunk=4))
    stream.read(tokens(6))
    before = stream.deltas()
    with pytest.raises(ttt.TTTError, match=message):
        stream.read(tokens(6))
    assert before[0].any() and stream.tokens == 6
    assert_identical(stream.deltas(), before)
    assert_identical(model.state_dict(), stock().state_dict())


def test_the_check_finds_a_hidden_counter_and_a_product_that_does_not_fit():
    calls = []

    class Counting(ttt.Rule):
        def write(self, state, chunk):
            calls.append(1)
            return written(state["delta"] + len(calls))

    class Transposed(ttt.Rule):
        def write(self, state, chunk):
            return written(state["delta"] + chunk.keys.mT @ chunk.inputs)

    for rule, message in [(Counting(), "not repeatable"), (Transposed(), "check its shapes")]:
        with pytest.raises(ttt.RuleError, match=message):
            ttt.check_rule(rule)


@pytest.mark.parametrize(
    "rule", ["learned", "ridge", plugins.Mapped, plugins.Hebb(0.5), ttt.TTTConfig("step")], ids=str
)
def test_sound_rules_pass_the_check_and_leave_the_seed_alone(rule):
    before = torch.get_rng_state()
    ttt.check_rule(rule)
    assert_identical(torch.get_rng_state(), before)


def stream_of(write, **attributes):
    ttt.register_rule("mine")(type("Mine", (ttt.Rule,), {"write": staticmethod(write), **attributes}))
    return ttt.Stream(own("mine", chunk=4))


def or_in_place(tensor):
    bits = tensor.view(torch.int32)
    bits |= 1


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.__setitem__(0, 5),
        lambda t: t.__iadd__(1),
        lambda t: t.data.mT[1:].zero_(),
        lambda t: torch.mul(t, 2, out=t),
        lambda t: torch.sort(-t, out=(t, torch.empty(t.shape, dtype=torch.long))),
        lambda t: F.hardtanh(t, 2, 3, True),
        lambda t: torch.nn.init.uniform_(t),
        lambda t: torch._foreach_add_([t], 1),
        lambda t: torch.ops.aten.add_.Tensor(t, t),
        or_in_place,
    ],
)
@pytest.mark.parametrize("key", ["delta", "rows"])
def test_each_way_to_change_a_state_in_place_is_refused_before_it_acts(change, key):
    def write(state, chunk):
        if chunk.position:
            change(state["delta"] if key == "delta" else state["rows"].blocks[0])
        return written(state["delta"]) | {"rows": ttt.Blocks().append(chunk.keys)}

    stream = stream_of(write)
    stream.read(tokens(6))
    before = {name: tensor.clone() for name, tensor in stream.snapshot().weights.tensors().items()}
    with pytest.raises(ttt.RuleError, match=f'changed its input `state."{key}".`'):
        stream.read(tokens(6))
    assert_identical(stream.snapshot().weights.tensors(), before)


def test_numpy_and_a_gradient_of_the_rules_own_leave_the_state_alone():
    def write(state, chunk):
        state["delta"].numpy()[:] = 7
        with torch.enable_grad():
            (state["delta"].requires_grad_() - 1).square().sum().backward()
        return {"delta": state["delta"].detach() - 0.25 * state["delta"].grad}

    stream = stream_of(write)
    stream.read(tokens(6))
    mark = stream.snapshot()
    for _ in range(2):
        stream.revert(mark)
        stream.read(tokens(4))
        assert stream.deltas()[0].unique().tolist() == [0.75]


def test_a_change_that_no_call_shows_is_found_afterwards():
    def write(state, chunk, tensor):
        with torch._C.DisableTorchFunction():  # as in compiled code
            tensor(state["delta"]).add_(1)
        return state

    with pytest.raises(ttt.RuleError, match="changed its input"):
        stream_of(lambda state, chunk: write(state, chunk, lambda t: t)).read(tokens(6))
    stream_of(lambda state, chunk: write(state, chunk, lambda t: t.data))
    with pytest.raises(ttt.RuleError, match="changed its inputs"):
        ttt.check_rule("mine")


def test_what_a_write_leaves_alone_is_neither_copied_nor_checked_again(monkeypatch):
    places, checked = [], []

    def write(state, chunk):
        places.extend([state["table"].data_ptr()] if chunk.layer == 0 and chunk.position else [])
        return {"table": torch.ones(99)} | state | written(state["delta"])

    monkeypatch.setattr("ttt.engine.reader.require_finite", lambda layer, *tensors: checked.append(len(tensors)))
    (stream := stream_of(write)).read(tokens(13))
    assert places == [stream.snapshot().weights.states[0]["table"].data_ptr()] * 2
    assert checked == [2, 2, 1, 1, 1, 1]


def last(rows, wanted):
    return rows[len(rows) - wanted :]


def with_carried(state, chunk, wanted, carried):
    sums = chunk.hidden.cumsum(0) + (0 if carried is None else carried)
    return last(sums, wanted), sums[-1]


def recalling(recall):
    def write(self, state, chunk):
        return state | {"read_last": chunk.outputs[-1].clone()}

    return type("Recalling", (ttt.Rule,), {"write": write, "recall": staticmethod(recall)})


@pytest.mark.parametrize(
    ("message", "recall"),
    [
        ("in pieces", lambda state, chunk, wanted, _: (last(chunk.embeddings.roll(-1, 0), wanted), None)),
        ("in pieces", lambda state, chunk, wanted, _: with_carried(state, chunk, wanted, None)),
        ("finite tensor", lambda state, chunk, wanted, _: (chunk.hidden[-wanted:], None)),  # all, when none is wanted
        ("finite tensor", lambda state, chunk, wanted, _: (last(chunk.hidden, wanted) / 0, None)),
        ("what to carry on", lambda state, chunk, wanted, _: last(chunk.hidden, wanted)),
        ("input `chunk.hidden`", lambda state, chunk, wanted, _: (last(chunk.hidden.mul_(2), wanted), None)),
        ("input `state", lambda state, chunk, wanted, _: (state["read_last"].mul_(2).expand(wanted, -1), None)),
    ],
)
def test_a_faulty_recall_is_named(message, recall):
    ttt.check_rule(recalling(with_carried))
    with pytest.raises(ttt.RuleError, match=message):
        ttt.check_rule(recalling(recall))
