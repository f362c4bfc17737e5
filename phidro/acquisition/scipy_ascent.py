"""Local ascent from a batch of starts, by BoTorch's SciPy optimiser."""

import warnings
from collections.abc import Callable, Mapping, Sequence

import torch
from botorch.generation import gen_candidates_scipy
from torch import Tensor

LinearConstraint = tuple[Tensor, Tensor, float]


def ascend_scipy(
    function: Callable[[Tensor], Tensor],
    starts: Tensor,
    lower: Tensor,
    upper: Tensor,
    held: Sequence[int],
    options: Mapping[str, float | None],
    *,
    apart: bool = False,
    inequalities: Sequence[LinearConstraint] = (),
    equalities: Sequence[LinearConstraint] = (),
) -> Tensor:
    """Improve ``starts``, ``(B, d)``, for a function of ``B x 1 x d``. Each start keeps its own ``held`` columns.

    BoTorch runs the starts in step only without constraints, and with the SciPy versions that it knows. Otherwise it
    merges them into one problem, unless ``apart`` is set or columns are held, which a merged problem cannot do.
    """
    if apart or held:
        options = {**options, "max_optimization_problem_aggregation_size": 1}
    # BoTorch warns of each line search that ends at a kink; such a search has done its job.
    with warnings.catch_warnings(record=True), torch.enable_grad():
        ascended, _ = gen_candidates_scipy(
            starts[:, None, :],
            function,
            lower,
            upper,
            inequality_constraints=list(inequalities),
            equality_constraints=list(equalities),
            fixed_features={column: starts[:, column] for column in held},
            options=dict(options),
        )
    return ascended[:, 0].detach()
