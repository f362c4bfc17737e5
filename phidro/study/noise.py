"""Settings that are exact in an experiment, but off by a normal error in later use."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.distributions import Normal

from phidro.ambiguity import AmbiguitySet, PhiBall, WassersteinBall
from phidro.gp import Layout, Shifted
from phidro.space import Numeric, Row, Space
from phidro.space.parameters import as_number

_REACH = 4.0  # standard deviations
_FEW_CONTEXTS = 32  # beside more, the errors of one setting are a whole standard deviation apart, and not half


class InputNoise:
    """The adversary reweighs pairs of a context and an error, whose columns follow those of the context."""

    def __init__(self, deviations: Mapping[str, float], space: Space) -> None:
        self.deviations, shares = dict[str, float](), []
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
        if (cost := ball._cost) is not None:
            cost = (
                cost[:, None, :, None].hypot((offsets[:, None] - offsets).norm(dim=-1)[:, None]).view(len(weights), -1)
            )
        return WassersteinBall(contexts, ball.radius, weights, cost)

    def rows(self, contexts: list[Row]) -> list[Row]:
        """Return the contexts of a widened ball in plain form."""
        pairs = [zip(self.deviations.items(), its, strict=True) for its in self._errors(len(contexts))[0].tolist()]
        errors = [{error_name(name): deviation * z for (name, deviation), z in its} for its in pairs]
        return [context | error for context in contexts for error in errors]

    def layout(self, plain: Layout, contexts: Tensor) -> Layout:
        """Return the layout for the contexts of a widened ball."""
        return Shifted(contexts, plain.x_dims, plain.c_dims, plain.example, self.columns)

    def around(self, x: Tensor) -> Tensor:
        """Return a decision, and then settings that it may turn into."""
        errors = self._errors(math.inf)[0].to(x) * self._shares.to(x)
        return torch.cat([x[None], x.repeat(len(errors), 1).index_add(1, x.new_tensor(self.columns).long(), errors)])

    def _errors(self, n_contexts: float) -> tuple[Tensor, Tensor]:
        """Return errors in standard deviations, and their weights. A grid is all but exact for smooth outcomes."""
        if len(self.columns) > 1:
            return self._joint.contexts, self._joint.weights
        errors = torch.linspace(-_REACH, _REACH, 17 if n_contexts <= _FEW_CONTEXTS else 9, dtype=torch.float64)
        return errors[:, None], (errors.square() / -2).softmax(0)


def error_name(parameter: str) -> str:
    """Return what the error of a parameter is called among the contexts."""
    return f"{parameter} error"
