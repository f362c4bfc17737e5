"""Design problems with known answers, as (prior, likelihood); shared by the tests and the benchmarks."""

import json
import math
from pathlib import Path
from typing import ClassVar

import torch
from scipy.optimize import brentq
from torch.distributions import (
    Bernoulli,
    Binomial,
    Dirichlet,
    Distribution,
    HalfNormal,
    Independent,
    LogNormal,
    Multinomial,
    Normal,
    Uniform,
    constraints,
)

from phidro.design import Censored, Simulator

REFERENCE = json.loads(Path(__file__).with_name("reference.json").read_text())


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def standard_normal(size):
    return Independent(Normal(tensor([0.0] * size), 1.0), 1)


class PositiveNormal(Distribution):
    """N(1, 1) truncated to positive values."""

    arg_constraints: ClassVar = {}
    support = constraints.positive

    def __init__(self):
        self.normal = Normal(tensor([1.0]), 1.0)
        self.cut = self.normal.cdf(tensor(0.0))
        super().__init__(batch_shape=torch.Size([1]))

    def icdf(self, value):
        return self.normal.icdf(self.cut + (1 - self.cut) * value)

    def sample(self, sample_shape=()):
        return self.icdf(torch.rand(*sample_shape, 1, dtype=torch.float64))

    def log_prob(self, value):
        return self.normal.log_prob(value) - (1 - self.cut).log()


def hidden(likelihood, runs=2**13):
    return Simulator(lambda theta, design: likelihood(theta, design).sample(), runs)


def linear(theta, design):
    """With a standard normal prior, each entry gains ln(1 + design^2) / 2."""
    return Independent(Normal(theta * design, 1.0), 1)


def linear_worst_case(design, radius):
    """For one entry of `linear`: D is affine in theta^2, so the worst prior in a KL ball is a narrower normal."""
    variance = brentq(lambda v: (v - 1 - math.log(v)) / 2 - radius, 1e-9, 1)
    return (math.log1p(design**2) + (variance - 1) * design**2 / (1 + design**2)) / 2


def ab_test(theta, design):
    """Ten participants, of whom design[0] are in group A."""
    return Independent(Normal(torch.where(torch.arange(10) < design, theta[..., :1], theta[..., 1:]), 1.0), 1)


def huan_marzouk(theta, design):
    return Independent(Normal(theta**3 * design**2 + theta * (-(0.2 - design).abs()).exp(), 0.01), 1)


def death_process(theta, times):
    """A fresh population of 50 for each time."""
    return Independent(Binomial(50, probs=-(-theta * times).expm1()), 1)


def markov_death_process(theta, waits):
    """One population of 10, counted after each of two waits."""
    first, second = (-theta * waits.cumsum(-1)).exp().unbind(-1)
    return Multinomial(10, probs=torch.stack([1 - first, first - second, second], -1))


def psychometric(theta, levels):
    return Independent(Bernoulli(logits=theta - levels), 1)


def location_finding(theta, sensor):
    """The log intensity, at one point of the plane, of two hidden sources."""
    x, y = sensor.unbind(-1)
    intensity = sum(1 / (1e-4 + (theta[..., i] - x) ** 2 + (theta[..., i + 1] - y) ** 2) for i in (0, 2))
    return Normal((0.1 + intensity).log(), 0.5)


def pharmacokinetic(theta, times):
    absorption, elimination, volume = theta.exp().split(1, dim=-1)
    decay = (-elimination * times).exp() - (-absorption * times).exp()
    mean = 400 / volume * absorption / (absorption - elimination) * decay
    return Independent(Normal(mean, (0.01 * mean**2 + 0.1).sqrt()), 1)


def baskets(theta, design):
    """How much more one basket of three goods is liked than another, as the logit of a slider that has stops."""
    (rho, *shares, log_utility), stop = theta.unbind(-1), math.log(2**22 - 1)
    first, second = (
        (
            sum(share * (rho * good).exp() for share, good in zip(shares, goods.unbind(-1), strict=True)).log() / rho
        ).exp()
        for goods in design.clamp(min=1e-6).log().split(3, -1)
    )
    utility, distance = log_utility.exp(), (design[..., :3] - design[..., 3:]).norm(dim=-1)
    return Censored(Normal(utility * (first - second), 0.005 * utility * (1 + distance)), -stop, stop)


def discounting(theta, design):
    """Whether 100 after a delay, of which the design has ln(1 + days), is preferred to a sum today."""
    worth = 100 / (1 + theta[..., 0].exp() * design[..., 0].expm1())
    return Bernoulli(0.01 + 0.98 * torch.special.ndtr((worth - design[..., 1]) / theta[..., 1]))


def michaelis_menten(theta, design):
    return Normal(theta[..., 0] * design[..., 0] / (theta[..., 1] + design[..., 0]), 2.5)


PROBLEMS = {
    "ab_test": (Independent(Normal(tensor([0.0, 0.0]), tensor([10.0, 1.82])), 1), ab_test),
    "huan_marzouk_1": (Independent(Uniform(tensor([0.0]), 1.0), 1), huan_marzouk),
    "huan_marzouk_2": (Independent(Uniform(tensor([0.0]), 1.0), 1), huan_marzouk),
    "death_process_dad": (PositiveNormal(), death_process),
    "death_process_markov": (Independent(LogNormal(tensor([0.0]), 1.0), 1), markov_death_process),
    "psychometric_1p": (Independent(Normal(tensor([7.0]), 2.0), 1), psychometric),
    "location_finding_1": (standard_normal(4), location_finding),
    "pharmacokinetic": (Independent(Normal(tensor([1.0, 0.1, 20.0]).log(), 0.05**0.5), 1), pharmacokinetic),
}

# Each has a prior, a likelihood, the bounds of a design and a number of steps.
TASKS = {
    "location": (*PROBLEMS["location_finding_1"], tensor([[-4, -4], [4, 4]]), 30),
    "ces": (
        [Uniform(tensor(0.01), 1), Dirichlet(tensor([1, 1, 1])), Normal(tensor(1), 3)],
        baskets,
        tensor([[0] * 6, [100] * 6]),
        10,
    ),
    "discounting": ([Normal(tensor(-4.25), 1.5), HalfNormal(tensor(2))], discounting, tensor([[0, 0], [10, 100]]), 20),
    "pharmacokinetic": (*PROBLEMS["pharmacokinetic"], tensor([[0], [24]]), 10),
    "michaelis_menten": (Uniform(tensor([20, 20]), 200), michaelis_menten, tensor([[0], [400]]), 20),
}
