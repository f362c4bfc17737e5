"""Turning a ``torch.distributions`` object into a finite weighted set of contexts."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, MultivariateNormal
from torch.quasirandom import SobolEngine

from phidro.seeding import seeded
from phidro.space import Row, Space
from phidro.space.parameters import Categorical, Integer, Parameter

_MOST_CLIPPED = 0.25  # beyond this share, a wrong unit is likelier than a tail


def sample_contexts(
    reference: Distribution | Mapping[str, Distribution], space: Space, n: int, seed: int
) -> tuple[list[Row], list[float]]:
    """Return contexts and weights: the whole support if it is small, else n samples, clipped to their ranges.

    One distribution covers all the contexts in their order; a mapping gives an independent one for each.
    """
    if isinstance(reference, Distribution):
        parts = [reference]
    elif set(reference) == set(space.parameters) and all(isinstance(d, Distribution) for d in reference.values()):
        parts = [reference[name] for name in space.parameters]
    else:
        raise ValueError(f"A reference given by name needs one torch Distribution for each of {[*space.parameters]}.")
    widths = [(part.batch_shape + part.event_shape).numel() for part in parts]
    if sum(widths) != len(space.parameters):
        raise ValueError(
            f"The reference gives {sum(widths)} numbers per sample, but there are {len(space.parameters)} contexts."
        )
    draws, weights = _enumerate(parts, n) or (_draw(parts, widths, n, seed), torch.ones(n, dtype=torch.float64))
    columns = {
        name: _as_values(name, kind, column, weights)
        for (name, kind), column in zip(space.parameters.items(), draws.T, strict=True)
    }
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)], weights.tolist()


def _enumerate(parts: Sequence[Distribution], most: int) -> tuple[Tensor, Tensor] | None:
    if not all(part.has_enumerate_support and not part.batch_shape + part.event_shape for part in parts):
        return None
    supports = [part.enumerate_support() for part in parts]
    if len(parts) > 1 and torch.Size(map(len, supports)).numel() > most:
        return None
    masses = [part.log_prob(support).exp().double().cpu() for part, support in zip(parts, supports, strict=True)]
    points = torch.cartesian_prod(*(support.double().cpu() for support in supports)).reshape(-1, len(parts))
    return points, torch.cartesian_prod(*masses).reshape(-1, len(parts)).prod(-1)


def _draw(parts: Sequence[Distribution], widths: list[int], n: int, seed: int) -> Tensor:
    """Map Sobol points through each inverse CDF; a distribution without one is sampled at random."""
    uniform = SobolEngine(sum(widths), scramble=True, seed=seed).draw(n, dtype=torch.float64).clamp(1e-9, 1 - 1e-9)
    columns = []
    with seeded(seed), torch.no_grad():
        for part, levels in zip(parts, uniform.split(widths, -1), strict=True):
            try:
                draws = _quantiles(part, levels.reshape(n, *part.batch_shape, *part.event_shape))
            except NotImplementedError:
                draws = part.sample((n,))
            columns.append(draws.reshape(n, -1).double().cpu())
    return torch.cat(columns, -1)


def _quantiles(distribution: Distribution, levels: Tensor) -> Tensor:
    if isinstance(distribution, Independent):
        return _quantiles(distribution.base_dist, levels)
    if isinstance(distribution, MultivariateNormal):
        normal = torch.special.ndtri(levels).to(distribution.loc)
        return distribution.loc + (distribution.scale_tril @ normal[..., None])[..., 0]
    return distribution.icdf(levels.to(distribution.sample().device))


def _as_values(name: str, kind: Parameter, draws: Tensor, weights: Tensor) -> list:
    if isinstance(kind, Categorical):
        if not torch.isin(draws, torch.arange(kind.size)).all():
            raise ValueError(f"The reference of {name!r} must give positions of levels, from 0 to {kind.size - 1}.")
        return [kind.levels[int(position)] for position in draws]
    draws = draws.round() if isinstance(kind, Integer) else draws
    clipped = draws.clamp(kind.low, kind.high)
    if (share := weights[clipped != draws].sum() / weights.sum()) > _MOST_CLIPPED:
        raise ValueError(
            f"{share:.0%} of the reference of {name!r} lies outside its range, {kind.low} to {kind.high}; "
            "widen the range or check the units."
        )
    return [kind.check(value) for value in clipped.tolist()]
