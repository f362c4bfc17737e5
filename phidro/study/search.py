"""Maximising an acquisition function over real, integer and categorical parameters."""

import torch
from botorch.acquisition import AcquisitionFunction
from torch import Tensor

from phidro.acquisition import ContextAcquisition, DualUpperConfidenceBound, ascend_dual, select_starts
from phidro.acquisition.scipy_ascent import ascend_scipy
from phidro.space import Space
from phidro.space.constraints import ConstrainedSpace

_ENUMERATED = 4096  # a finite space up to this size is scored whole
_ALTERNATIONS = 3
_DISCRETE_STEPS = 20
_SMALLEST_GAIN = 1e9 * torch.finfo(torch.float64).eps  # 2e-7 standard deviations of the outcome


def ranked_candidates(
    acquisition: AcquisitionFunction, space: Space, known: Tensor, raw_samples: int, num_restarts: int
) -> Tensor:
    """Return points of the space, best first: local maxima, then the samples that they were found from.

    ``known`` holds the points tried so far. The search looks at them too, since late in a study the best point
    tends to lie on a narrow peak beside one of them.
    """
    exact = acquisition.exact if isinstance(acquisition, DualUpperConfidenceBound) else acquisition
    if space.size <= _ENUMERATED:
        points = space.grid().to(known)
        return points[_score(exact, points).argsort(descending=True, stable=True)]

    sampled = space.sample(raw_samples, seed=int(torch.randint(2**31, ()))).to(known)
    raw = torch.cat([sampled, space.allowed(known[-raw_samples:].clamp(0, 1).unique(dim=0))])
    raw_scores = _score(exact, raw)
    points = raw[select_starts(raw, raw_scores, num_restarts)]
    for _ in range(_ALTERNATIONS):
        if isinstance(space, ConstrainedSpace):
            points = torch.stack([space.ascend(lambda x: exact(x[None, None])[0], point) for point in points])
        elif len(space.discrete_columns) < space.width:
            points = _ascend(acquisition, points, space.discrete_columns)
        climbed = _climb(exact, space, points) if space.discrete_columns else points
        if torch.equal(climbed, points):
            break
        points = climbed
    scores = torch.cat([_score(exact, points), raw_scores])
    return torch.cat([points, raw])[scores.argsort(descending=True, stable=True)]


def _score(acquisition: AcquisitionFunction, points: Tensor) -> Tensor:
    with torch.no_grad():
        return acquisition(points[:, None, :]).nan_to_num(-torch.inf)


def _ascend(acquisition: AcquisitionFunction, points: Tensor, held: list[int]) -> Tensor:
    """Improve the real columns by gradient ascent."""
    bounds = torch.stack([torch.zeros_like(points[0]), torch.ones_like(points[0])])
    if isinstance(acquisition, DualUpperConfidenceBound):
        return ascend_dual(acquisition, points, bounds, "scipy" if points.is_cpu else "adam", held)
    function = acquisition.pinned(points) if isinstance(acquisition, ContextAcquisition) else acquisition
    options = {"maxiter": 100, "ftol": _SMALLEST_GAIN, "factr": None}
    return ascend_scipy(function, points, bounds[0], bounds[1], held, options, apart=True)


def _climb(acquisition: AcquisitionFunction, space: Space, points: Tensor) -> Tensor:
    """Improve the discrete columns, by the best single change at a time."""
    for _ in range(_DISCRETE_STEPS):
        variants = space.neighbours(points)
        best = _score(acquisition, variants.flatten(0, 1)).view(len(points), -1).argmax(-1)
        climbed = variants.take_along_dim(best[:, None, None], 1)[:, 0]
        if torch.equal(climbed, points):
            break
        points = climbed
    return points
