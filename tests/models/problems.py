"""Models of every supported kind, and a small problem whose robust optimum is known on paper."""

import torch
from botorch.models import MixedSingleTaskGP, ModelListGP, MultiTaskGP, SingleTaskGP
from botorch.models.ensemble import EnsembleModel
from botorch.models.map_saas import EnsembleMapSaasSingleTaskGP
from botorch.models.transforms import ChainedOutcomeTransform, Log, Normalize, Standardize
from gpytorch.kernels import LinearKernel, MaternKernel, PeriodicKernel, RBFKernel, ScaleKernel

import phidro
from tests.gps import make_gp, outcome, rand


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


BOUNDS = tensor([[0.0], [1.0]])
CONTEXTS, WEIGHTS = tensor([[0.0], [0.5], [1.0]]), tensor([0.9, 0.09, 0.01])
BALL = phidro.PhiBall(CONTEXTS, "tv", 0.8, WEIGHTS)
# The adversary moves 0.4 to c = 1. Near the optimum it takes it from c = 0.5 and then c = 0: (0.59, 0, 0.41).
ROBUST_OPTIMUM, MEAN_OPTIMUM = 0.2 + 0.6 * 0.41, 0.2 + 0.6 * 0.055
TRIED = tensor([[0.0], [0.12], [0.25], [0.62], [0.75], [0.88], [1.0]])


def bowl(x, c):
    return -10 * (x - 0.2 - 0.6 * c) ** 2


def tv_worst_case(values, moved=0.4):
    """The worst case in ``BALL`` of ``(..., 3)``, by moving mass by hand."""
    ordered, order = values.sort(descending=True)
    kept = (WEIGHTS[order].cumsum(-1) - moved).clamp(min=0).diff(prepend=torch.zeros_like(values[..., :1]))
    return (kept * ordered).sum(-1) + moved * ordered[..., -1]


def known_gp(*functions, stretch=1.0, **options):
    """A GP that has all but learnt the functions of (x, c). Its contexts are ``stretch`` times theirs."""
    points = torch.cartesian_prod(TRIED[:, 0], CONTEXTS[:, 0])
    values = torch.stack([function(*points.T) for function in functions], dim=-1)
    model = SingleTaskGP(points * tensor([1.0, stretch]), values, 1e-5 * values.var(0).expand_as(values), **options)
    model.covar_module.lengthscale = 0.7
    return model.eval()


class Members(EnsembleModel):
    """Three functions with the weights 0.6, 0.3 and 0.1."""

    _num_outputs = 1

    def __init__(self):
        super().__init__(weights=tensor([6.0, 3.0, 1.0]))

    def forward(self, X):
        return torch.stack([outcome(X), outcome(1 - X), 2 + outcome(X / 2)], dim=-3)


def two_outputs(**options):
    points = rand(20, 3)
    model = SingleTaskGP(points, torch.cat([outcome(points), 5 * outcome(1 - points)], -1), **options)
    model.covar_module.lengthscale = 0.3 + rand(2, 1, 3)
    model.likelihood.noise = tensor([[1e-3], [1e-2]])
    return model.eval()


def mixed():
    points = torch.cat([rand(20, 1).mul(3).floor(), rand(20, 2, seed=1)], -1)
    return MixedSingleTaskGP(points, outcome(points), cat_dims=[0]).eval()


def two_tasks():
    points = torch.cat([rand(20, 3), torch.arange(20)[:, None] % 2], -1)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return MultiTaskGP(points, outcome(points), task_feature=-1).eval()


def saas():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = EnsembleMapSaasSingleTaskGP(rand(20, 3), outcome(rand(20, 3)), num_taus=3)
    model.covar_module.base_kernel.lengthscale = 0.3 + rand(3, 1, 3)
    return model.eval()


class Subclassed(SingleTaskGP):
    def forward(self, x):
        return super().forward(x.square())


def logged(**options):
    points = rand(20, 3)
    model = SingleTaskGP(points, outcome(points).exp(), **options)
    model.likelihood.noise = 1e-3
    return model.eval()


def log_then_standardize():
    return ChainedOutcomeTransform(log=Log(), standardize=Standardize(1))


# All have two decision columns and one context column.
GAUSSIAN = {
    "default": make_gp,
    "scaled_rbf": lambda: make_gp(covar_module=ScaleKernel(RBFKernel(ard_num_dims=3)), input_transform=Normalize(3)),
    "fixed_noise": lambda: make_gp(train_Yvar=1e-4 + 1e-2 * rand(40, 1)),
    "matern": lambda: make_gp(covar_module=MaternKernel()),
    "sum_kernel": lambda: make_gp(covar_module=PeriodicKernel() + LinearKernel()),
    "subclass": lambda: make_gp(cls=Subclassed),
    "mixed": mixed,
    "two_outputs": two_outputs,
    "two_matern_outputs": lambda: two_outputs(covar_module=MaternKernel(ard_num_dims=3, batch_shape=torch.Size([2]))),
    "two_tasks": two_tasks,
    "list": lambda: ModelListGP(make_gp(), make_gp(n=25, covar_module=MaternKernel())),
    "saas": saas,
    "list_with_saas": lambda: ModelListGP(make_gp(), saas()),
}
OTHERS = {
    "log": lambda: logged(outcome_transform=Log()),
    "log_standardize": lambda: logged(outcome_transform=log_then_standardize()),
    "log_matern": lambda: logged(outcome_transform=log_then_standardize(), covar_module=MaternKernel()),
    "list_with_log": lambda: ModelListGP(make_gp(), logged(outcome_transform=Log())),
    "members": Members,
}
MODELS = GAUSSIAN | OTHERS


def robust(model, ball, **options):
    return phidro.RobustModel(model, ball, **{"maximize": [True, False][: model.num_outputs], **options})


def joined(x, contexts):
    """Every row of x in every context, ``(q n, d)``."""
    return torch.cat([x.repeat_interleave(len(contexts), 0), contexts.repeat(len(x), 1)], -1)
