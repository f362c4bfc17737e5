"""Several GPs as one: independent outputs, their weighted sum, and an ensemble."""

from collections.abc import Callable, Iterable, Sequence
from typing import Self

import torch
from torch import Tensor

from phidro.gp.base import ContextGP, Draws, Extend, JointSampler, constant
from phidro.gp.dense import DenseGP


class Outputs(ContextGP):
    """Independent parts, each with one output or more."""

    def __init__(self, parts: Sequence[ContextGP]) -> None:
        self.parts, self.layout = parts, parts[0].layout
        self.block_size = min(part.block_size for part in parts)
        self.n_outputs = sum(part.n_outputs for part in parts)
        self.n_observations = max(part.n_observations for part in parts)

    def mean(self, x: Tensor) -> Tensor:
        return self._gather(part.mean(x) for part in self.parts)

    def marginals(self, x: Tensor) -> tuple[Tensor, Tensor]:
        means, variances = zip(*(part.marginals(x) for part in self.parts), strict=True)
        return self._gather(means), self._gather(variances)

    def variance_of_average(self, x: Tensor, weights: Tensor) -> Tensor:
        return self._gather(part.variance_of_average(x, weights) for part in self.parts)

    def covariance(self, x: Tensor, weights: Tensor, points: Tensor) -> Tensor:
        return self._gather(part.covariance(x, weights, points) for part in self.parts)

    def variance_of_result(self, points: Tensor) -> Tensor:
        return self._gather(part.variance_of_result(points) for part in self.parts)

    def condition(self, points: Tensor, y: Tensor | None = None) -> Self:
        told = [None] * len(self.parts) if y is None else self._share(y)
        return type(self)([part.condition(points, its) for part, its in zip(self.parts, told, strict=True)])

    def sample(self, x: Tensor, normals: Tensor) -> Tensor:
        return self._gather(part.sample(x, its) for part, its in zip(self.parts, self._share(normals), strict=True))

    def path(self) -> Callable[[Tensor], Tensor]:
        paths = [part.path() for part in self.parts]
        return lambda x: self._gather(path(x) for path in paths)

    @constant
    def sampler(self) -> JointSampler:
        return _Samplers([part.sampler for part in self.parts], independent=True)

    def _gather(self, results: Iterable[Tensor]) -> Tensor:
        return torch.cat([r if part.n_outputs > 1 else r[None] for part, r in zip(self.parts, results, strict=True)])

    def _share(self, by_output: Tensor) -> list[Tensor]:
        return [its.squeeze(0) for its in by_output.split([part.n_outputs for part in self.parts])]


class Ensemble(Outputs):
    """An even mixture of members. Conditioning moves each member and leaves them equally likely, as in BoTorch."""

    parts: Sequence[DenseGP]

    def __init__(self, members: Sequence[DenseGP]) -> None:
        super().__init__(members)
        self.n_outputs = 1

    def mean(self, x: Tensor) -> Tensor:
        return super().mean(x).mean(0)

    def marginals(self, x: Tensor) -> tuple[Tensor, Tensor]:
        means, variances = super().marginals(x)
        return means.mean(0), variances.mean(0) + means.var(0, correction=0)

    def variance_of_average(self, x: Tensor, weights: Tensor) -> Tensor:
        averages = (super().mean(x) * weights).sum(-1)
        return super().variance_of_average(x, weights).mean(0) + averages.var(0, correction=0)

    def covariance(self, x: Tensor, weights: Tensor, points: Tensor) -> Tensor:
        averages = (super().mean(x) * weights).sum(-1)
        at_points = torch.stack([member.regression.mean(points) for member in self.parts])
        between = (averages - averages.mean(0)).T @ at_points / len(self.parts)
        return super().covariance(x, weights, points).mean(0) + between

    def variance_of_result(self, points: Tensor) -> Tensor:
        means = torch.stack([member.regression.mean(points) for member in self.parts])
        return super().variance_of_result(points).mean(0) + means.var(0, correction=0)

    def sample(self, x: Tensor, normals: Tensor) -> Tensor:
        shares = normals.tensor_split(len(self.parts))
        return torch.cat([member.sample(x, its) for member, its in zip(self.parts, shares, strict=True)], 1)

    def path(self) -> Callable[[Tensor], Tensor]:
        return self.parts[int(torch.randint(len(self.parts), (), device="cpu"))].path()

    @constant
    def sampler(self) -> JointSampler:
        return _Samplers([member.sampler for member in self.parts], independent=False)

    def _share(self, by_output: Tensor) -> list[Tensor]:
        return [by_output] * len(self.parts)


class WeightedSum(Outputs):
    """Has the moments of offset + coefficients . outputs, for parts of one output each. Its samples are by output."""

    def __init__(self, parts: Sequence[ContextGP], coefficients: Tensor, offset: float) -> None:
        super().__init__(parts)
        self.coefficients, self.offset, self.n_outputs = coefficients.to(torch.float64, copy=True), offset, 1

    def mean(self, x: Tensor) -> Tensor:
        return self.offset + self._sum(super().mean(x), power=1)

    def marginals(self, x: Tensor) -> tuple[Tensor, Tensor]:
        means, variances = super().marginals(x)
        return self.offset + self._sum(means, power=1), self._sum(variances, power=2)

    def variance_of_average(self, x: Tensor, weights: Tensor) -> Tensor:
        return self._sum(super().variance_of_average(x, weights), power=2)

    def covariance(self, x: Tensor, weights: Tensor, points: Tensor) -> Tensor:
        return self._sum(super().covariance(x, weights, points), power=2)

    def variance_of_result(self, points: Tensor) -> Tensor:
        return self._sum(super().variance_of_result(points), power=2)

    def condition(self, points: Tensor, y: Tensor | None = None) -> Self:
        return type(self)(Outputs(self.parts).condition(points, y).parts, self.coefficients, self.offset)

    def _sum(self, by_output: Tensor, power: int) -> Tensor:
        return torch.tensordot(self.coefficients**power, by_output.double(), 1)


class _Samplers:
    """Independent outputs each take normals of their own. The members of an ensemble share theirs."""

    def __init__(self, parts: list[JointSampler], independent: bool) -> None:
        self.parts, self.independent, total = parts, independent, sum if independent else max
        self.n_common, self.n_per_row = total(p.n_common for p in parts), total(p.n_per_row for p in parts)
        self.in_order = all(part.in_order for part in parts)

    def entries(self, n_rows: int, n_leading: int = 0) -> int:
        return sum(part.entries(n_rows, n_leading) for part in self.parts)

    def start(self, rows: Tensor, common: Tensor, normals: Tensor) -> tuple[Draws, Extend]:
        by_row = [part.n_per_row for part in self.parts]
        shares = self._share(common, [part.n_common for part in self.parts]), self._share(normals, by_row)
        started = [part.start(rows, *its) for part, *its in zip(self.parts, *shares, strict=True)]

        def extend(x: Tensor, normals: Tensor) -> Draws:
            shares = zip(started, self._share(normals, by_row), strict=True)
            return self._join([its_extend(x, its) for (_, its_extend), its in shares])

        return self._join([draws for draws, _ in started]), extend

    def _share(self, normals: Tensor, widths: list[int]) -> Sequence[Tensor]:
        return normals.split(widths, -1) if self.independent else [normals[..., :width] for width in widths]

    def _join(self, draws: list[Draws]) -> Draws:
        def joined(samples: slice) -> Tensor:
            parts = [each(samples) for each in draws]
            if not self.independent:
                return torch.cat(parts, 2)
            n_members = max(part.shape[2] for part in parts)
            return torch.cat([part.expand(-1, -1, n_members, -1, -1, -1) for part in parts], -1)

        return joined
