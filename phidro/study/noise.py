"""Settings that are exact in an experiment, but off by a normal error in later use."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.distributions import Normal

from phidro.ambiguity import AmbiguitySet, PhiBall, WassersteinBall
from phidro.space import Numeric, Row, Space
from phidro.space.parameters import as_number

_REACH = 4.0  # standard deviations
_FEW_CONTEXTS = 32  # beside more, the errors of one setting are a whole standard deviation apart, and not half


class InputNoise:
    """The adversary reweighs pairs of a context and an error, whose columns follow those of the context."""

    def __init__(self, deviations: Mapping[str, float], space: Space) -> None:
        self.deviations, self._width, shares = dict[str, float](), space.width, []
        for name, deviation in deviations.items():
            kind = space.parameters.get(name)
            if not isinstance(kind, Numeric) or kind.log:
                raise ValueError(f"input_noise names {name!r}, which is not a numeric parameter on a plain scale.")
            if as_number(deviation) <= 0:
                raise ValueError(f"input_noise of {name!r} must be a standard deviation above 0, got {deviation!r}.")
            self.deviations[name] = float(deviation)
            shares.append(kind.encode(kind.low + deviation)[0])
        self.columns, self._shares = [space.spans[name].start for name in deviations], torch.tensor(shares).double()
        if (k := len(shares)) > 1:
            normal, bounds = Normal(torch.zeros(k, dtype=torch.float64), 1.0), [[-_REACH] * k, [_REACH] * k]
            self._joint = PhiBall.from_distribution(normal, "chi2", 0, bounds, n_contexts=min(24 * k, 128))

    def widened(self, ball: AmbiguitySet) -> AmbiguitySet:
        """Return the same kind of ball on every pair of a context and an error."""
        errors, weights = (each.to(ball.contexts) for each in self._errors(len(ball.contexts)))
        offsets, n = errors * self._shares.to(errors), len(ball.contexts)
        contexts = torch.cat([ball.contexts.repeat_interleave(len(errors), 0), offsets.repeat(n, 1)], -1)
        weights = torch.outer(ball.weights, weights).flatten()
        if isinstance(ball, PhiBall):
            return PhiBall(contexts, ball.divergence, ball.radius, weights)
        assert isinstance(ball, WassersteinBall)
        cost = None if ball._cost is None else torch.cat([ball._cost, ball._cost.new_ones(len(self.columns))])
        return WassersteinBall(contexts, ball.radius, weights, cost)

    def rows(self, contexts: list[Row]) -> list[Row]:
        """Return the contexts of a widened ball in plain form."""
        pairs = [zip(self.deviations.items(), its, strict=True) for its in self._errors(len(contexts))[0].tolist()]
        errors = [{error_name(name): deviation * z for (name, deviation), z in its} for its in pairs]
        return [context | error for context in contexts for error in errors]

    def moves(self, n_contexts: float) -> Tensor:
        """Return the errors that go with so many contexts as moves of an encoded decision, ``(K, d_x)``."""
        errors = self._errors(n_contexts)[0] * self._shares
        return errors @ torch.eye(self._width, dtype=errors.dtype)[self.columns]

    def _errors(self, n_contexts: float) -> tuple[Tensor, Tensor]:
        """Return errors in standard deviations, and their weights. A grid is all but exact for smooth outcomes."""
        if len(self.columns) > 1:
            return self._joint.contexts, self._joint.weights
        errors = torch.linspace(-_REACH, _REACH, 17 if n_contexts <= _FEW_CONTEXTS else 9, dtype=torch.float64)
        return errors[:, None], (errors.square() / -2).softmax(0)


def error_name(parameter: str) -> str:
    """Return what the error of a parameter is called among the contexts."""
    return f"{parameter} error"
