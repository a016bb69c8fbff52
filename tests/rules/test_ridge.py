import pytest
import torch

from ttt.errors import NonFiniteWriteError
from ttt.rules import ridge
from ttt.rules.arithmetic import require_finite
from ttt.rules.prior import damped_inverse, value_metric


def moment(size):
    rows = torch.randn(50, size, dtype=torch.float64) * torch.arange(1, size + 1)
    return rows.T @ rows / len(rows)


@pytest.mark.parametrize("chunk", [1, 7, 40])
def test_writing_residuals_in_chunks_solves_the_whole_ridge_regression(chunk):
    torch.manual_seed(0)
    keys, wanted, prior = torch.randn(40, 6).double(), torch.randn(40, 3).double(), moment(6)
    delta, inverse = torch.zeros(3, 6).double(), damped_inverse(prior, 0.1)
    for z, y in zip(keys.split(chunk), wanted.split(chunk), strict=True):
        change, inverse = ridge.solve(z, y - z @ delta.T, inverse)
        delta = delta + change
    exact = torch.linalg.inv(prior + 0.1 * prior.diag().mean() * torch.eye(6) + keys.T @ keys)
    torch.testing.assert_close((delta, inverse), (wanted.T @ keys @ exact, exact))


def test_fading_keeps_the_rule_able_to_learn_and_p_below_its_start():
    torch.manual_seed(0)
    start, key, value = torch.eye(4), torch.tensor([[3.0, 0, 0, 0]]), torch.ones(1, 2)
    last_change = {}
    for kept in (1.0, 0.9):
        delta, inverse = torch.zeros(2, 4), start
        for _ in range(500):
            delta, inverse = ridge.fade(delta, inverse, start, kept)
            change, inverse = ridge.solve(key, value, inverse)
        last_change[kept] = change.norm()
        assert torch.linalg.eigvalsh(start - inverse).min() > -1e-6
    assert last_change[0.9] > 100 * last_change[1.0]


def test_a_typical_value_is_worth_one_nat():
    torch.manual_seed(0)
    gradients = torch.randn(200, 5).double() * torch.tensor([1, 2, 3, 40, 500])
    values = gradients @ value_metric(gradients.T @ gradients / 200, 0.5)
    assert (values * gradients).sum(-1).mean().item() == pytest.approx(1)


def test_a_failed_factorisation_is_refused():
    change, _ = ridge.solve(torch.ones(2, 3), torch.ones(2, 2), -torch.eye(3))
    with pytest.raises(NonFiniteWriteError):
        require_finite(0, change)


@pytest.mark.parametrize(
    ("layers", "depth", "sources"),
    [
        ([0, 6, 12, 18, 24], 30, {12: 18, 18: 18, 24: 24}),
        ([0, 6, 12, 18, 24, 30], 36, {12: 18, 18: 18, 24: 24, 30: 30}),
        ([0, 6, 12], 16, {0: 0, 6: 6, 12: 12}),
    ],
)
def test_low_layers_are_spared_only_where_enough_remain(layers, depth, sources):
    assert ridge.Ridge().sources({layer: layer / depth for layer in layers}) == sources
