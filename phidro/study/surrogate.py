"""The fitted model of a study's observations."""

import warnings
from dataclasses import dataclass

import torch
from botorch import settings
from botorch.exceptions import ModelFittingError
from botorch.models.model import Model
from torch import Tensor

from phidro.memory import require_memory
from phidro.seeding import derive_seed, seeded
from phidro.study.method import Method


@dataclass(frozen=True)
class Surrogate:
    """A GP of standardised outcomes: outcome = level + scale * GP. The scale is negative when minimising."""

    model: Model
    inputs: Tensor
    targets: Tensor
    level: float
    scale: float


class Fitter:
    """Builds surrogates whose hyperparameters come from the first k * floor(n / k) of n rows, for k = ``refit_every``.

    They then depend on the rows alone, not on when ``ask`` was called. The last fit is kept, to be reused.
    """

    def __init__(self, method: Method, d_x: int, maximize: bool, refit_every: int, seed: int) -> None:
        self.method, self.d_x, self.maximize, self.refit_every, self.seed = method, d_x, maximize, refit_every, seed
        self._fitted_on: Tensor | None = None
        self._hyperparameters: dict[str, Tensor] = {}

    def surrogate(self, inputs: Tensor, outcomes: Tensor) -> Surrogate:
        """Return the model of ``inputs``, ``(n, d)``, and ``outcomes``, ``(n,)``."""
        require_memory(10 * len(inputs) ** 2, f"An exact GP on {len(inputs):,} observations", inputs.device)
        n_fit = len(inputs) // self.refit_every * self.refit_every or len(inputs)
        data = torch.cat([inputs, outcomes[:, None]], -1)[:n_fit]
        if self._fitted_on is None or not torch.equal(self._fitted_on, data):
            self._hyperparameters = self._fit(inputs[:n_fit], self._standardize(outcomes[:n_fit])[0])
            self._fitted_on = data
        targets, level, scale = self._standardize(outcomes)
        return Surrogate(self._build(inputs, targets, self._hyperparameters), inputs, targets, level, scale)

    def believing(self, surrogate: Surrogate, points: Tensor) -> Surrogate:
        """Return the surrogate as if ``points`` had been observed at their posterior means, which shrinks only σ."""
        with torch.no_grad():
            targets = torch.cat([surrogate.targets, surrogate.model.posterior(points).mean])
        inputs = torch.cat([surrogate.inputs, points])
        model = self._build(inputs, targets, self._hyperparameters)
        return Surrogate(model, inputs, targets, surrogate.level, surrogate.scale)

    def _standardize(self, outcomes: Tensor) -> tuple[Tensor, float, float]:
        """Unlike BoTorch's ``Standardize``, which takes outcomes of order 1e-9 for constant, this has no units."""
        level = outcomes.mean().item()
        constant = bool((outcomes == outcomes[0]).all())
        scale = (abs(level) or 1.0 if constant else outcomes.std().item()) * (1 if self.maximize else -1)
        return (outcomes[:, None] - level) / scale, level, scale

    def _build(self, inputs: Tensor, targets: Tensor, hyperparameters: dict[str, Tensor]) -> Model:
        with settings.validate_input_scaling(False):  # contexts may be observed outside their declared range
            model = self.method.model(inputs, targets, self.d_x)
        for name, value in hyperparameters.items():
            model.get_parameter(name).data.copy_(value)
        return model.eval()

    def _fit(self, inputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        with seeded(derive_seed(self.seed, len(inputs)), inputs.device):
            model = self._build(inputs, targets, {})
            try:
                self.method.fit(model)
            except (ModelFittingError, RuntimeError) as error:
                warnings.warn(f"The GP fit failed, so its initial hyperparameters are used: {error}", stacklevel=2)
                return {}
        return {name: value.detach() for name, value in model.named_parameters()}
