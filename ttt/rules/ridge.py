"""The ridge rule: recursive least squares from an MLP's keys to the descent of the next-token loss."""

import torch
from torch import Tensor

from ttt.rules.delta import Factors, full_precision

# Chosen on two books with SmolLM2-135M; docs/results.md has the method.
KEY_DAMPING = 1.0  # whitening the keys further writes more noise than signal
_TOTAL_RATE = 38.0  # shared among the adapted layers at lr = 1
_MIDDLE = 0.4  # the depth, from 0 to 1, at which a layer gets its full rate
_TYPICAL_ENTROPY = 3.0  # nats


def layer_rates(depths: list[float], lr: float) -> list[float]:
    """Share the rate among layers at these depths. Low ones get little: their gradients are mostly noise."""
    shares = [min(max((depth / _MIDDLE) ** 2, 0.1), 1.0) for depth in depths]
    return [lr * _TOTAL_RATE * share / max(sum(shares), 2.0) for share in shares]


def gradient_sources(depths: dict[int, float]) -> dict[int, int]:
    """The layers that earn their cost, each with the layer whose gradient gives its values.

    The lowest third of a model adds little. The backward pass stops halfway down, and the layers below
    take its last gradient, which the residual stream carries to them nearly as it is. A choice of
    fewer than three layers above the lowest third is left whole.
    """
    if len(kept := [layer for layer, depth in depths.items() if depth >= 1 / 3]) < 3:
        return {layer: layer for layer in depths}
    lowest = next((layer for layer in kept if depths[layer] >= 1 / 2), kept[-1])
    return {layer: max(layer, lowest) for layer in kept}


def emphasis(entropy: Tensor, depth: float) -> Tensor:
    """Each token's weight. Near the output, a layer learns most where the model was unsure."""
    return (entropy / _TYPICAL_ENTROPY) ** min(max(depth / _MIDDLE - 1, 0.0), 1.0)


def damped_inverse(moment: Tensor, damping: float) -> Tensor:
    """(M + damping · mean(diag M) · I)⁻¹ for a second moment M."""
    damped = moment.clone()
    damped.diagonal().add_((damping * moment.diagonal().mean()).clamp(min=1e-20))
    return torch.cholesky_inverse(torch.linalg.cholesky(damped)).contiguous()


def value_metric(moment: Tensor, damping: float) -> Tensor:
    """The matrix M [d, d] that turns a descent g into a value g M, given the descents' second moment.

    It shrinks the directions in which the loss is steep. Its scale makes g M gᵀ one on average,
    so a typical value would lower its token's loss by one nat in any layer of any model.
    """
    inverse = damped_inverse(moment, damping)
    return inverse / (inverse * moment).sum().clamp(min=1e-20)


def solve(keys: Tensor, values: Tensor, inverse: Tensor) -> tuple[Tensor, Tensor]:
    """Fit values [n, d] to keys [n, f], given P [f, f]. Return the change to Δ, and the next P.

    U = Z P;  K = (U Zᵀ + I)⁻¹ U;  the change is Vᵀ K, and P becomes P − Uᵀ K.
    With the Cholesky factor L Lᵀ = U Zᵀ + I and R = L⁻¹ U, that is P − Rᵀ R, which stays symmetric.
    """
    with full_precision(keys.device):
        spread = keys @ inverse  # U [n, f]
        gram = spread @ keys.mT
        gram.diagonal().add_(1)
        factor, failed = torch.linalg.cholesky_ex(gram)
        factor = factor.masked_fill(failed != 0, torch.nan)  # the caller refuses what is not finite
        whitened = torch.linalg.solve_triangular(factor, spread, upper=False)  # R [n, f]
        targets = torch.linalg.solve_triangular(factor, values, upper=False)  # [n, d]
        return targets.mT @ whitened, torch.addmm(inverse, whitened.mT, whitened, alpha=-1)


def fit(keys: Tensor, values: Tensor, inverse: Tensor, ridge: float) -> Tensor:
    """Δ = Vᵀ (Z P Zᵀ + λ I)⁻¹ Z P, which all but interpolates: λ is `ridge` times the median of diag Z P Zᵀ."""
    return fit_factors(keys, values, inverse, ridge).dense()


def fit_factors(keys: Tensor, values: Tensor, inverse: Tensor, ridge: float) -> Factors:
    """`fit`, with Δ left in its two factors."""
    with full_precision(keys.device):
        spread = keys @ inverse
        gram = spread @ keys.mT
        gram.diagonal().add_((ridge * gram.diagonal().median()).clamp(min=1e-20))
        return Factors(values, torch.linalg.solve(gram, spread))


def fade(delta: Tensor, inverse: Tensor, initial: Tensor, kept: float) -> tuple[Tensor, Tensor]:
    """Keep the share `kept` of Δ, and move P back towards its start to match.

    This is a Kalman filter's step for weights that drift. Unlike dividing P by a forgetting factor,
    it cannot make P grow past its start in directions that a text never visits.
    """
    return (delta, inverse) if kept == 1 else (delta * kept, torch.lerp(initial, inverse, kept**2))
