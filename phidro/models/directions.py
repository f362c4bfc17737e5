"""Which way is bad for each output, and whether the BoTorch code that asks for robust values agrees.

BoTorch applies objectives and constraints after the adversary has moved, and tells a model nothing about them. If they
point the other way, the adversary becomes a helper. Only the call stack shows who is asking.
"""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from traceback import walk_stack
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from botorch.acquisition import AcquisitionFunction
from botorch.acquisition.analytic import (
    LogProbabilityOfFeasibility,
    PosteriorStandardDeviation,
    ScalarizedPosteriorMean,
)
from botorch.acquisition.logei import qLogProbabilityOfFeasibility
from botorch.acquisition.monte_carlo import qPosteriorStandardDeviation
from botorch.acquisition.objective import PosteriorTransform
from botorch.acquisition.utils import get_optimal_samples
from botorch.generation.sampling import SamplingStrategy
from botorch.models.model import Model
from torch import Tensor

from phidro.gp.dispatch import members
from phidro.gp.sampled import transformed
from phidro.models.posterior import RobustPosterior, WideNormalSampler
from phidro.seeding import seeded

Merit = Callable[[Tensor], Tensor]  # of samples, (..., q, m); more is better

_WITHOUT_OBJECTIVE = (
    PosteriorStandardDeviation,
    qPosteriorStandardDeviation,
    LogProbabilityOfFeasibility,
    qLogProbabilityOfFeasibility,
)
_CHECKED = "_phidro_checked"  # an attribute of the caller: those of its models that agree with it
_ROWS, _SAMPLES = 16, 8
_OPPOSED = 0.25  # the share of good samples that may gain from the adversary's move, as where a factor changes sign


def check_directions(maximize: bool | Sequence[bool], n_outputs: int) -> tuple[bool, ...]:
    """Return one flag per output, or say what is wrong with those given."""
    flags = np.atleast_1d(maximize.cpu() if isinstance(maximize, Tensor) else maximize)
    if flags.dtype != bool or flags.shape != (n_outputs,):
        raise ValueError(
            f"maximize is {maximize!r}; give one True or False for each of the {n_outputs} outputs: True where large "
            "values are good, False for a cost or a constraint <= 0."
        )
    return tuple(flags.tolist())


def check_caller(robust: Model, X: Tensor, transform: PosteriorTransform | None = None, of_paths: bool = False) -> None:
    """Try the objective and the constraints of a stock acquisition function on a few samples, at its first call."""
    caller = _stock_caller()
    for model in (getattr(caller, name, None) for name in ("model", "constraint_model")):
        if robust not in members(model) or model in (checked := vars(caller).setdefault(_CHECKED, [])):
            continue
        # A list, like a path, applies its posterior transform after the adversary.
        later = getattr(caller, "posterior_transform", None) if of_paths or model is not robust else None
        rows = X.detach().flatten(0, -2)
        rows = rows[:: math.ceil(len(rows) / _ROWS), None]
        with torch.no_grad(), seeded(0, X.device):
            samples, directions = _trial_samples(model, rows, transform)
            for name, merit in _merits(caller, model, rows, later):
                _check_agreement(name, merit, samples, directions)
        checked.append(model)


def _stock_caller() -> Any:
    """Return the acquisition function or sampling strategy that is scoring points, if its rule is BoTorch's own."""
    for frame, _ in islice(walk_stack(inspect.currentframe()), 2, None):
        if frame.f_code is check_caller.__code__:  # which is drawing its own samples
            return None
        if frame.f_code is get_optimal_samples.__code__:
            return SimpleNamespace(**frame.f_locals)
        caller = frame.f_locals.get("self") if frame.f_code.co_name == "forward" else None
        if isinstance(caller, AcquisitionFunction | SamplingStrategy):
            rules = caller.forward, getattr(caller, "_sample_forward", caller.forward)
            return caller if all(rule.__module__.startswith("botorch.") for rule in rules) else None
    return None


def _trial_samples(model: Model, X: Tensor, transform: PosteriorTransform | None) -> tuple[Tensor, list[bool | None]]:
    """Return ``(S, B, 1, m)`` at ``(B, 1, d_x)``, and each output's direction, or ``None`` if it has no adversary."""
    samples, shape = [], torch.Size([_SAMPLES])
    directions: list[bool | None] = []
    for member in members(model):
        posterior = member.posterior(X, posterior_transform=transform)
        is_robust = isinstance(posterior, RobustPosterior)
        drawn = WideNormalSampler(shape, seed=0)(posterior) if is_robust else posterior.rsample(shape)
        samples.append(drawn.flatten(2, -2)[:, :, :1])  # of an ensemble, one member will do
        directions += posterior.adversary.directions(drawn.shape[-1]) if is_robust else [None] * drawn.shape[-1]
    return torch.cat(samples, -1), directions


def _merits(caller: Any, model: Model, X: Tensor, transform: PosteriorTransform | None) -> Iterator[tuple[str, Merit]]:
    """Yield, by name, all that a caller wants of one of its models at X."""
    if model is getattr(caller, "constraint_model", None):
        yield "A constraint", torch.neg
        return
    objective = getattr(caller, "objective", None)

    def score(samples: Tensor) -> Tensor:
        if transform is not None:
            samples = transformed(transform, samples[..., None, :], X[..., None, :])[..., 0, :]
        if objective is not None:
            return objective(samples, X=X)
        scale = caller.weights.sum() if isinstance(caller, ScalarizedPosteriorMean) else 1
        chosen = scale * samples[..., getattr(caller, "objective_index", slice(None))]
        return chosen if getattr(caller, "maximize", True) else -chosen

    if not isinstance(caller, _WITHOUT_OBJECTIVE):
        yield "The objective", score
    for owner in caller, objective:
        constraints = getattr(owner, "constraints", getattr(owner, "_constraints", None)) or []
        if isinstance(constraints, dict):  # the analytic classes have a lower and an upper bound for each output
            constraints = [
                partial(_side_of_bound, index, sign)
                for index, bounds in constraints.items()
                for sign, bound in zip((-1, 1), bounds, strict=True)
                if bound is not None
            ]
        yield from (("A constraint", partial(_slack, constraint)) for constraint in constraints)


def _side_of_bound(index: int, sign: int, samples: Tensor) -> Tensor:
    return sign * samples[..., index]


def _slack(constraint: Callable[[Tensor], Tensor], samples: Tensor) -> Tensor:
    return -constraint(samples)


def _check_agreement(name: str, merit: Merit, samples: Tensor, directions: list[bool | None]) -> None:
    """Refuse a merit whose better samples gain when an output is moved the adversary's way."""
    flat, before = samples.flatten(0, -2), merit(samples)
    steps = (0.1 * flat.std(0) + 1e-5 * flat.abs().amax(0)).diag()
    for output, maximize in enumerate(directions):
        if maximize is None:
            continue
        gains = merit(samples - steps[output] if maximize else samples + steps[output]) - before
        by_objective = (each.flatten(0, 2).unsqueeze(-1).flatten(1).T for each in (before, gains))
        for values, changes in zip(*by_objective, strict=True):
            values, changes = values[changes.abs() > 0], changes[changes.abs() > 0]
            if len(values) and (changes[values >= values.median()] > 0).float().mean() > _OPPOSED:
                raise ValueError(_disagreement(name, output, maximize))


def _disagreement(name: str, output: int, maximize: bool) -> str:
    wanted, taken = ("small", "least") if maximize else ("large", "largest")
    return (
        f"{name} of this acquisition function prefers {wanted} values of output {output}, but the RobustModel takes "
        f"its {taken} expectation, which is then the best case and not the worst. For a cost, give "
        "RobustModel(..., maximize=False) and negate it too, in the objective or by the acquisition function's own "
        "maximize=False. A reward takes maximize=True and no negation, and a constraint <= 0 takes maximize=False. "
        "Give a target, or an output that is wanted both ways, as a posterior_transform, which acts before the "
        "adversary and whose result is maximised."
    )
