"""What a benchmark problem is, and the test functions, which are all maximised."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import torch
from botorch.test_functions import Ackley, Branin, Hartmann, SixHumpCamel, SyntheticTestFunction
from torch import Tensor
from torch.distributions import Distribution, Normal, TransformedDistribution, Uniform
from torch.distributions.transforms import AffineTransform, PowerTransform

from phidro.bench.landscapes import random_landscape
from phidro.divergences import as_numbers
from phidro.policy.task import Objective
from phidro.space import Categorical, Parameter, Real, Row, Space
from phidro.study.outcomes import Outcome, as_outcomes, objectives_of
from phidro.study.reference import GivenReference

_LARGEST = 1e100  # of an outcome, as for ``Optimizer``; the worst case squares these numbers
_MOST_GOALS = 4  # beyond which the hypervolume of a true front takes too long
_MOST_DECISIONS = 20  # of a landscape


@dataclass(frozen=True)
class Problem:
    """A known function to optimise, and where its contexts come from.

    Attributes:
        parameters: The decision, as for ``Optimizer``.
        contexts: The context, as for ``Optimizer``.
        function: ``f(x, c)`` without noise. x is ``(..., parameters)`` and c is ``(..., contexts)``, float64, with the
            same leading shape, in their own units; a category is the position of its level.
        reference: The true distribution of the context, as for ``Optimizer``.
        series: In place of a distribution, the contexts in the order in which they occurred.
        starts: Decisions from which the runner also seeks the optimum, such as one on a narrow peak.
        outcome: The name of one result to maximise, or an ``Outcome`` for each of several names, as for ``Optimizer``.
            The function then gives ``(..., outcomes)``, in their order.
    """

    parameters: Mapping[str, Parameter]
    contexts: Mapping[str, Parameter]
    function: Callable[[Tensor, Tensor], Tensor]
    reference: GivenReference | None = None
    series: Sequence[Row] | None = None
    starts: Sequence[Row] = ()
    outcome: str | Mapping[str, Outcome] = "f(x, c)"

    def __post_init__(self) -> None:
        if (self.reference is None) == (self.series is None):
            raise ValueError("A Problem needs either a reference or a series.")
        if not (isinstance(self.starts, Sequence) and all(isinstance(start, Mapping) for start in self.starts)):
            raise ValueError(f"starts must be a list of dicts, each with a value for {list(self.parameters)}.")
        if self.n_goals > _MOST_GOALS:
            raise ValueError(f"A Problem has at most {_MOST_GOALS} goals; got {self.n_goals}.")
        if self.n_goals > 1 and self.starts:
            raise ValueError("starts are for a Problem with one goal.")
        space = Space(self.parameters)
        try:
            object.__setattr__(self, "starts", [space.check(space.allowed(start)) for start in self.starts])
        except ValueError as error:
            raise ValueError(f"Among the starts, {error}.") from None

    @property
    def objectives(self) -> list[Objective]:
        """The goals, and then the limits."""
        return objectives_of(as_outcomes(self.outcome, maximize=True))

    @property
    def n_goals(self) -> int:
        """How many goals and targets there are."""
        return sum(not each.is_limit for each in self.objectives)

    @property
    def outcome_shape(self) -> tuple[int, ...]:
        """The shape of the function's value for one decision in one context."""
        return () if isinstance(self.outcome, str) else (len(self.outcome),)

    def by_name(self, outcomes: Tensor) -> dict[str, Tensor]:
        """Return each outcome's part of the function's values."""
        if isinstance(self.outcome, str):
            return {self.outcome: outcomes}
        return dict(zip(self.outcome, outcomes.unbind(-1), strict=True))

    def rewards(self, outcomes: Tensor) -> Tensor:
        """Return what each objective wants large, ``(objectives, ...)``: for a target, minus the squared distance."""
        by_name = self.by_name(outcomes)
        return torch.stack([_reward(each, by_name[each.outcome]) for each in self.objectives])

    def outcomes(self, x: Tensor, contexts: Tensor) -> Tensor:
        """Return f for each row of x in each context, ``(len(x), len(contexts))``, and any axis of outcomes."""
        shape = (len(x), len(contexts))
        return self.paired(x[:, None, :].expand(*shape, -1), contexts.expand(*shape, -1))

    def paired(self, x: Tensor, contexts: Tensor) -> Tensor:
        """Return f for each decision in its own context. Both have the same leading shape."""
        values, shape = as_numbers(self.function(x, contexts)).double(), (*x.shape[:-1], *self.outcome_shape)
        if values.shape != shape:
            raise ValueError(f"The problem's function must give values of shape {shape}; got {tuple(values.shape)}.")
        if (bad := ~(values.abs() <= _LARGEST)).any():
            place = bad.reshape(*x.shape[:-1], -1).any(-1)
            raise ValueError(
                f"The problem's function must give finite values, up to {_LARGEST:g}; got {values[bad][0]} "
                f"at x = {x[place][0].tolist()} and c = {contexts[place][0].tolist()}."
            )
        return values


def _reward(objective: Objective, y: Tensor) -> Tensor:
    return objective.sign * y if objective.is_limit or objective.number is None else -(y - objective.number).square()


def as_columns(kinds: Mapping[str, Parameter], rows: Sequence[Row]) -> Tensor:
    """Return rows in the form that a problem's function takes."""
    number = {name: kind.levels.index if isinstance(kind, Categorical) else float for name, kind in kinds.items()}
    return torch.tensor([[number[name](row[name]) for name in kinds] for row in rows], dtype=torch.float64)


def ridge() -> Problem:
    """A high peak that collapses in unusual contexts, beside a lower one that holds in all of them."""
    return _unit_problem(_ridge, 1, 1, _normal(1))


def on_grid(function: Callable[[], SyntheticTestFunction]) -> Problem:
    """A negated test function whose last input is one of 30 evenly spaced contexts of equal weight."""
    instance = function()
    return _unit_problem(partial(_negated, instance), instance.dim - 1, 1, [{"c1": i / 29} for i in range(30)])


def with_normal_context(function: Callable[[], SyntheticTestFunction]) -> Problem:
    """A negated test function whose last input is N(0.5, 0.2²), clipped to [0, 1]."""
    instance = function()
    return _unit_problem(partial(_negated, instance), instance.dim - 1, 1, _normal(1))


def modified_branin() -> Problem:
    """-sqrt(B(x1, c1) B(c2, x2)) for the Branin function B, with two normal contexts."""
    return _unit_problem(partial(_modified_branin, Branin()), 2, 2, _normal(2))


def newsvendor() -> Problem:
    """Buy x at 5, sell up to the demand c at 9 and the rest at 1. Demand is Burr XII (2, 20)."""
    # c = ((1 - u)^(-1/20) - 1)^(1/2) for uniform u
    steps = [PowerTransform(_double(-1 / 20)), AffineTransform(-1.0, 1.0), PowerTransform(_double(0.5))]
    return _unit_problem(newsvendor_profit, 1, 1, TransformedDistribution(Uniform(_double(0), _double(1)), steps))


def newsvendor_profit(x: Tensor, c: Tensor) -> Tensor:
    """9 min(x, c) - 5 x + max(x - c, 0)."""
    return (9 * torch.minimum(x, c) - 5 * x + (x - c).clamp(min=0))[..., 0]


def branin_williams() -> Problem:
    """-B(x1, c1) B(c2, x2) for the Branin function B, in twelve weighted contexts."""
    first, second = {0.2: 0.15, 0.4: 0.35, 0.6: 0.35, 0.8: 0.15}, {0.25: 0.25, 0.5: 0.5, 0.75: 0.25}
    reference = [({"c1": c1, "c2": c2}, first[c1] * second[c2]) for c1, c2 in product(first, second)]
    return _unit_problem(partial(_branin_williams, Branin()), 2, 2, reference)


def f6() -> Problem:
    """A negated quadratic in four decisions, whose coefficients depend on three uniform contexts."""
    return _unit_problem(_f6, 4, 3, Uniform(_double(0).expand(3), _double(1)))


def landscape(name: str) -> Problem:
    """A random landscape of the suite, such as ``peaks_3``. Its outcomes are y1, y2 and so on, with the goals first."""
    if name.rpartition("_")[2] not in map(str, range(1, _MOST_DECISIONS + 1)):
        raise ValueError(f"The landscape {name!r} must end in a number of decisions from 1 to {_MOST_DECISIONS}.")
    d_x, contexts, function, n_goals, floors = random_landscape(name)
    reference = [{f"c{i}": value for i, value in enumerate(context, 1)} for context in contexts]
    outcomes = [Outcome(goal="maximize")] * n_goals + [Outcome(at_least=floor) for floor in floors]
    problem = _unit_problem(function, d_x, len(contexts[0]), reference)
    return replace(problem, outcome={f"y{i}": each for i, each in enumerate(outcomes, 1)})


SYNTHETIC: dict[str, Callable[[], Problem]] = {
    "ridge": ridge,
    "branin": partial(on_grid, Branin),
    "hartmann3": partial(on_grid, partial(Hartmann, 3)),
    "hartmann6": partial(on_grid, partial(Hartmann, 6)),
    "camel": partial(on_grid, SixHumpCamel),
    "ackley": partial(with_normal_context, partial(Ackley, 3)),
    "hartmann": partial(with_normal_context, partial(Hartmann, 6)),
    "modified_branin": modified_branin,
    "newsvendor": newsvendor,
    "branin_williams": branin_williams,
    "f6": f6,
}


def _unit_problem(function: Callable[..., Tensor], d_x: int, d_c: int, reference: GivenReference) -> Problem:
    parameters = {f"x{i + 1}": Real(0, 1) for i in range(d_x)}
    return Problem(parameters, {f"c{i + 1}": Real(0, 1) for i in range(d_c)}, function, reference)


def _double(number: float) -> Tensor:
    return torch.tensor(number, dtype=torch.float64)


def _normal(d_c: int) -> Distribution:
    return Normal(_double(0.5).expand(d_c), 0.2)


def _negated(function: SyntheticTestFunction, x: Tensor, c: Tensor) -> Tensor:
    low, high = function.bounds
    return -function.evaluate_true(low + (high - low) * torch.cat([x, c], -1))


def _branin_williams(branin: Branin, x: Tensor, c: Tensor) -> Tensor:
    return -_negated(branin, x[..., :1], c[..., :1]) * _negated(branin, c[..., 1:], x[..., 1:])


def _modified_branin(branin: Branin, x: Tensor, c: Tensor) -> Tensor:
    return -(-_branin_williams(branin, x, c)).sqrt()


def _f6(x: Tensor, c: Tensor) -> Tensor:
    (x1, x2, x3, x4), w = (10 * x - 5).unbind(-1), 4 * c - 2
    slopes = [x1**2 - x2 + x3 - x4 + 2, -x1 + 2 * x2**2 - x3**2 + 2 * x4 + 1, 2 * x1 - x2 + 2 * x3 - x4**2 + 5]
    return (w * (w - torch.stack(slopes, -1))).sum(-1) - (5 * x1**2 + 4 * x2**2 + 3 * x3**2 + 2 * x4**2)


def _ridge(x: Tensor, c: Tensor) -> Tensor:
    fragile = (2.0 - 14 * (c - 0.5).square()) * torch.exp(-(((x - 0.25) / 0.15) ** 2))
    steady = (1.1 + 0.2 * c) * torch.exp(-(((x - 0.75) / 0.15) ** 2))
    return (fragile + steady)[..., 0]
