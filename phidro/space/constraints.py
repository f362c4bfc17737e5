"""Linear constraints on parameters, and the space that they leave."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np
import torch
from torch import Tensor

from phidro.space.encoding import Space
from phidro.space.parameters import Categorical, Integer, Parameter, Real, as_number
from phidro.space.polytope import Polytope

_SIFTED = 2**14  # Sobol points tried before a walk takes over


@dataclass(frozen=True)
class LinearConstraint:
    """Limits on a weighted sum of real and integer parameters, in their own units, also for one on a log scale.

    Attributes:
        coefficients: The weight of each parameter in the sum, by name.
        at_least: The smallest sum allowed.
        at_most: The largest sum allowed.
        equals: The only sum allowed, as for the parts of a mixture.
    """

    coefficients: Mapping[str, float]
    _: KW_ONLY
    at_least: float | None = None
    at_most: float | None = None
    equals: float | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.coefficients, Mapping) and set(map(as_number, self.coefficients.values())) - {0}):
            raise ValueError(f"A constraint needs a nonzero coefficient by name, got {self.coefficients!r}.")
        if (self.equals is None) == (self.at_least is None and self.at_most is None):
            raise ValueError("A constraint needs either equals, or one or both of at_least and at_most.")
        if self.limits[0] > self.limits[1]:
            raise ValueError(f"A constraint needs at_least <= at_most, got {self.at_least} and {self.at_most}.")

    @property
    def limits(self) -> tuple[float, float]:
        """The smallest and the largest sum allowed."""
        low, high = (self.at_least, self.at_most) if self.equals is None else (self.equals, self.equals)
        return -math.inf if low is None else as_number(low), math.inf if high is None else as_number(high)


class ConstrainedSpace(Space):
    """A space whose samples, grid and neighbours all satisfy the constraints.

    These are linear in *shares*: how far each numeric parameter is from low to high. A share differs from the
    parameter's column only on a log scale.
    """

    def __init__(self, parameters: Mapping[str, Parameter], constraints: Sequence[LinearConstraint]) -> None:
        super().__init__(parameters)
        numeric = {name: kind for name, kind in parameters.items() if not isinstance(kind, Categorical)}
        for constraint in constraints:
            if not isinstance(constraint, LinearConstraint):
                raise ValueError(f"{constraint!r} is not a phidro.LinearConstraint.")
            if unknown := [name for name in constraint.coefficients if name not in numeric]:
                raise ValueError(f"A constraint names {unknown[0]!r}; it may name only {list(numeric)}.")
        kinds = numeric.values()
        low, high = np.array([(kind.low, kind.high) for kind in kinds], dtype=float).T
        weights = np.array([[each.coefficients.get(name, 0) for name in numeric] for each in constraints], dtype=float)
        sizes = abs(weights) @ (high - low)
        lower, upper = (np.array([each.limits for each in constraints]).T - weights @ low) / sizes
        steps = np.array([kind.size - 1 if isinstance(kind, Integer) else 0 for kind in kinds])
        self._polytope = Polytope(weights * (high - low) / sizes[:, None], lower, upper, steps)
        self._columns = [self.spans[name].start for name in numeric]
        self._log_ratios = [math.log(k.high / k.low) if isinstance(k, Real) and k.log else 0 for k in kinds]
        if self._polytope.member_near(np.full(len(numeric), 0.5)) is None:
            raise ValueError("No values within the parameters' ranges satisfy all the constraints.")

    def allowed(self, points: Tensor) -> Tensor:
        return points[self._holds(points)]

    def sample(self, n: int, seed: int) -> Tensor:
        """Return the points of a Sobol sequence that are allowed, then those of a random walk if they are too few."""
        points = super().sample(max(n, _SIFTED), seed)
        sifted = self.allowed(points)[:n]
        if len(sifted) == n:
            return sifted
        walked = points[: n - len(sifted)]
        tied = self._polytope.matrix.any(0)
        shares = np.where(tied, self._polytope.walk(len(walked), seed), self._shares(walked))
        members = [member for each in shares if (member := self._polytope.member_near(each)) is not None]
        walked = self._with_shares(
            walked[: len(members)], torch.as_tensor(np.reshape(members, (-1, len(self._columns))))
        )
        return torch.cat([sifted, self.allowed(walked)])

    def random(self, n: int) -> Tensor:
        return self.sample(n, seed=int(torch.randint(2**31, ())))

    def grid(self) -> Tensor:
        return self.allowed(super().grid())

    def neighbours(self, points: Tensor) -> Tensor:
        variants = super().neighbours(points)
        return variants.where(self._holds(variants)[..., None], points[:, None, :])

    def ascend(self, score: Callable[[Tensor], Tensor], point: Tensor) -> Tensor:
        """Return an allowed point that scores at least as well: ascend in all numeric columns, round, and ascend again.

        ``score`` takes one point, ``(width,)``, and is differentiable.
        """

        def loss(shares: np.ndarray) -> tuple[float, np.ndarray]:
            with torch.enable_grad():
                free = point.new_tensor(shares).requires_grad_()
                value = -score(self._with_shares(point, free))
                return value.item(), torch.autograd.grad(value, free)[0].cpu().numpy()

        polytope, start = self._polytope, self._shares(point)
        # The slope of each share in its column: a log scale needs small moves near its lower end.
        units = np.array(
            [r * (s + 1 / math.expm1(r)) if r else 1 for r, s in zip(self._log_ratios, start, strict=True)]
        )
        found = polytope.member_near(polytope.descend(loss, start, units))
        if found is not None and polytope.steps.any():
            found = polytope.member_near(polytope.descend(loss, found, units * (polytope.steps == 0)))
        if found is None:
            return point
        ascended = self._with_shares(point, point.new_tensor(found))
        with torch.no_grad():
            return ascended if self._holds(ascended) and score(ascended) > score(point) else point

    def _holds(self, points: Tensor) -> Tensor:
        return torch.as_tensor(self._polytope.holds(self._shares(points)), device=points.device)

    def _shares(self, points: Tensor) -> np.ndarray:
        columns = zip(self._log_ratios, points[..., self._columns].unbind(-1), strict=True)
        return torch.stack([(r * c).expm1() / math.expm1(r) if r else c for r, c in columns], -1).cpu().numpy()

    def _with_shares(self, points: Tensor, shares: Tensor) -> Tensor:
        columns = zip(self._log_ratios, shares.unbind(-1), strict=True)
        points = points.clone()
        points[..., self._columns] = torch.stack([(s * math.expm1(r)).log1p() / r if r else s for r, s in columns], -1)
        return points
