"""Ax's acquisition step on robust values."""

from dataclasses import replace
from typing import Any

import torch
from ax.adapter.transforms.one_hot import OH_PARAM_INFIX
from ax.core.search_space import SearchSpaceDigest
from ax.exceptions.core import DataRequiredError
from ax.generators.torch.botorch_modular.acquisition import Acquisition
from ax.generators.torch_base import TorchOptConfig
from botorch.acquisition import AcquisitionFunction, qLogExpectedImprovement, qLogNoisyExpectedImprovement
from botorch.acquisition.multi_objective import logei
from botorch.acquisition.objective import LinearMCObjective, MCAcquisitionObjective
from botorch.models.model import Model
from botorch.utils.multi_objective.hypervolume import infer_reference_point
from botorch.utils.multi_objective.pareto import is_non_dominated
from torch import Tensor

from phidro.ambiguity import PhiBall
from phidro.gp import Layout, bind
from phidro.integrations.ax.objectives import GoalModel
from phidro.models.goals import Goals


class RobustAcquisition(Acquisition):
    """Chooses the decision with Ax's own acquisition function on a ``GoalModel``, and then a context to try it in.

    Beside the first three arguments, which are in the model's units, it takes those of Ax's ``Acquisition``.
    """

    X_observed: Tensor | None
    X_pending: Tensor | None

    def __init__(
        self, goals: Goals, ball: PhiBall, context_dims: list[int], torch_opt_config: TorchOptConfig, **kwargs: Any
    ) -> None:
        self.goals, self.ball, self.context_dims = goals, ball, context_dims
        # Ax forgets the trials that differ in a fixed feature, but one in another context tried the same decision.
        fixed = torch_opt_config.fixed_features or {}
        self.fixed_decisions = {dim: value for dim, value in fixed.items() if dim not in context_dims}
        config = replace(
            torch_opt_config,
            objective_weights=goals.objectives,
            outcome_constraints=(-goals.bounded, -goals.floors[:, None]) if len(goals.floors) else None,
            fixed_features=self.fixed_decisions or None,
        )
        super().__init__(torch_opt_config=config, **kwargs)

    def _subset_model(
        self, model: Model, objective_weights: Tensor, outcome_constraints: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Model, Tensor, tuple[Tensor, Tensor] | None]:
        """Swap in the robust model, and restate the objectives and constraints in its outputs."""
        self.metrics, objectives, constraints = super()._subset_model(model, objective_weights, outcome_constraints)
        rows = objectives if constraints is None else torch.cat([objectives, -constraints[0]])
        picks = torch.eye(len(rows), dtype=rows.dtype, device=rows.device)
        restated = None if constraints is None else (-picks[len(objectives) :], constraints[1])
        return GoalModel(self.metrics, self.ball, self.context_dims, rows), picks[: len(objectives)], restated

    def _update_objective_thresholds(self, torch_opt_config: TorchOptConfig) -> None:
        """Infer the thresholds that the user left out, as Ax does, but from robust values."""
        if torch_opt_config.is_moo:
            given, reached = self.goals.thresholds, self._reached()
            inferred = infer_reference_point(reached[is_non_dominated(reached)], scale=0.1)
            self._objective_thresholds = given.where(~given.isnan(), inferred)

    def _construct_botorch_acquisition(
        self, botorch_acqf_class: type[AcquisitionFunction], botorch_acqf_options: dict[str, Any], model: Model
    ) -> AcquisitionFunction:
        """Noisy improvement is zero at a decision that was tried, so among finitely many it cannot ask for a repeat."""
        space = self.search_space_digest
        finite = {*space.discrete_choices, *self.fixed_decisions, *self.context_dims}
        if all(dim in finite or OH_PARAM_INFIX in name for dim, name in enumerate(space.feature_names)):
            if botorch_acqf_class is qLogNoisyExpectedImprovement:
                botorch_acqf_class = qLogExpectedImprovement
                botorch_acqf_options = {"best_f": self._reached().max(), **botorch_acqf_options}
            elif botorch_acqf_class is logei.qLogNoisyExpectedHypervolumeImprovement:
                botorch_acqf_class = logei.qLogExpectedHypervolumeImprovement
        return super()._construct_botorch_acquisition(botorch_acqf_class, botorch_acqf_options, model)

    def get_botorch_objective_and_transform(self, **kwargs: Any) -> tuple[MCAcquisitionObjective | None, None]:
        """Ax's transform would pick among outputs that are already robust, which is an objective's job."""
        objective, transform = super().get_botorch_objective_and_transform(**kwargs)
        return objective if transform is None else LinearMCObjective(transform.weights), None

    def optimize(
        self,
        n: int,
        search_space_digest: SearchSpaceDigest,
        fixed_features: dict[int, float] | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Optimise with the contexts held still, since they have no effect, and then fill in those not fixed."""
        fixed, pending = fixed_features or {}, self.X_pending
        contexts = self.ball.contexts[self.ball.reachable]
        for column, dim in enumerate(self.context_dims):
            if dim in fixed:
                contexts[:, column] = fixed[dim]
        held = {**fixed, **dict(zip(self.context_dims, contexts[0].tolist(), strict=True))}
        self.X_observed = self.X_pending = None  # or Ax's discrete optimisers would never repeat a decision
        points, values, weights = super().optimize(n, search_space_digest, fixed_features=held, **kwargs)

        x = points.detach()[:, [dim for dim in range(points.shape[-1]) if dim not in self.context_dims]]
        gp = bind(self.metrics, Layout.of(x, contexts, self.context_dims))
        chosen = points[:0].detach() if pending is None else pending
        for decision in x:  # each gets the context with the most variance once the earlier trials are in
            with torch.no_grad():
                variances = (gp.condition(chosen) if len(chosen) else gp).marginals(decision[None])[1]
            options, variances = gp.layout.join(decision), variances.reshape(-1, len(contexts)).sum(0)
            repeated = torch.isclose(options[:, None], chosen).all(-1).any(-1)
            chosen = torch.cat([chosen, options[(variances - repeated * variances.max()).argmax(), None]])
        return chosen[-len(points) :], values, weights

    def _reached(self) -> Tensor:
        """Return the robust objectives of the feasible decisions tried; if there is none, the worst of them all."""
        if self.X_observed is None:
            raise DataRequiredError("No trial within the search space has data for every metric that is optimised.")
        objectives, feasible = self.goals.judge(self._model.posterior(self.X_observed).mean)
        return objectives[feasible] if feasible.any() else objectives.amin(0, keepdim=True)
