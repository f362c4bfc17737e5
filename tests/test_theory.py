import itertools
import math

import numpy as np
import pytest
import torch

from benchmarks import regret_bound as benchmark
from phidro import PaperSchedule, theory, worst_case
from phidro.divergences import as_divergence
from tests.gps import rand

NAMES = ["tv", "chi2", "neyman_chi2", "kl", "reverse_kl", "hellinger"]
NAMES += ["cressie_read:1.2", "cressie_read:3", "cressie_read:12"]
SETTINGS = {"beta": 4.0, "information_gain": 2.0, "noise_variance": 0.1, "sup_norm": 1.0}


def pairs_of_distributions():
    """Merging contexts keeps the L1 distance and lowers a divergence, so pairs of coins are the hardest cases."""
    shares = torch.cat([torch.linspace(-12, 12, 81, dtype=torch.float64).sigmoid(), torch.tensor([0.0, 1.0])])
    coins = torch.cartesian_prod(shares, shares).T
    yield torch.stack([coins, 1 - coins], -1)
    yield torch.from_numpy(np.random.default_rng(0).dirichlet([0.5] * 7, (2, 500)))


@pytest.mark.parametrize("name", NAMES)
def test_gamma_bounds_the_l1_distance(name):
    divergence = as_divergence(name)
    for q, p in pairs_of_distributions():
        radii = divergence.between(q, p).clamp(min=0).tolist()
        bounds = p.new_tensor([theory.l1_bound(divergence, radius) for radius in radii])
        assert ((q - p).abs().sum(-1) <= bounds + 1e-7).all()


@pytest.mark.parametrize("name", NAMES[:-2])
def test_gamma_is_attained_by_a_fair_coin_in_a_small_ball(name):
    moved = worst_case([0.0, 1.0], name, 1e-6).weights
    assert (moved - 0.5).abs().sum().item() == pytest.approx(theory.l1_bound(name, 1e-6), rel=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_the_inverse_undoes_gamma(name):
    distances = [0, 1e-6, 0.4, 1.5, 1.99]
    assert [theory.l1_bound(name, theory.radius_within_l1(name, d)) for d in distances] == pytest.approx(distances)
    assert theory.l1_bound(name, math.inf) == 2


@pytest.mark.parametrize("name", NAMES)
def test_the_schedule_makes_the_radius_term_telescope(name):
    radii = [PaperSchedule()(as_divergence(name), step=t, samples=None, contexts=5) for t in range(1, 100)]
    assert theory.regret_bound(name, radii, **SETTINGS | {"beta": 0, "sup_norm": 3})[-1] == pytest.approx(3 * (10 - 1))


def test_the_bound_of_a_worked_example():
    bound = theory.regret_bound(
        "chi2", [0.25, 0.04], beta=[2, 1], information_gain=[1, 2], noise_variance=1 / math.expm1(4), sup_norm=10
    )
    assert bound.tolist() == pytest.approx([2 + 5, 4 + 7])


def test_greedy_information_gain_brackets_an_exhaustive_search():
    features = rand(6, 4) - 0.5
    covariance = features @ features.T
    bounds = theory.information_gain_bound(covariance, 4, noise_variance=0.05)
    for t, bound in enumerate(bounds.tolist(), 1):
        sets = torch.tensor([*itertools.combinations_with_replacement(range(6), t)])
        best = (torch.eye(t) + covariance[sets[:, :, None], sets[:, None, :]] / 0.05).logdet().max().item() / 2
        assert best - 1e-12 <= bound <= best / (1 - (1 - 1 / t) ** t) + 1e-12


def test_beta_gives_a_band_that_holds_a_function_of_known_norm():
    f, chosen = benchmark.rkhs_function(0).flatten(), (1500 * rand(40)).long()
    noise = torch.from_numpy(np.random.default_rng(0).normal(0, benchmark.NOISE_VARIANCE**0.5, 40))
    points = benchmark.GRID[chosen]
    posterior = benchmark.known_gp(points, (f[chosen] + noise)[:, None]).posterior(benchmark.GRID[:, None])
    errors = ((f - posterior.mean.flatten()) / posterior.variance.flatten().sqrt()).abs()
    gain = theory.information_gain_bound(benchmark.KERNEL(points).to_dense(), 40, benchmark.NOISE_VARIANCE)[-1]
    assert errors.max() <= theory.confidence_beta(benchmark.RKHS_NORM, gain).sqrt()
    assert theory.confidence_beta(2, 3.5, delta=1 / math.e).item() == pytest.approx(25)


def test_measured_regret_stays_under_the_bound(monkeypatch):
    """Two decisions in two contexts are learned so soon that the bound rules out a policy that never explores."""
    decisions, contexts = torch.tensor([[0, 1], [0, 0.1]], dtype=torch.float64)
    grid = torch.cartesian_prod(decisions, contexts)
    for name, points in {"DECISIONS": decisions, "CONTEXTS": contexts, "GRID": grid}.items():
        monkeypatch.setattr(benchmark, name, points)
    f, steps, noise_variance = grid.new_tensor([[2, 1], [50, 48]]), 120, benchmark.NOISE_VARIANCE
    covariance, sup_norm = benchmark.KERNEL(grid).to_dense(), f.abs().max().item()
    rkhs_norm = (f.flatten() @ torch.linalg.solve(covariance, f.flatten())).sqrt().item()
    gains = theory.information_gain_bound(covariance, steps, noise_variance)
    betas = theory.confidence_beta(rkhs_norm, gains)
    radii = [PaperSchedule()(as_divergence("kl"), step=t, samples=None, contexts=2) for t in range(1, steps + 1)]
    bound = theory.regret_bound(
        "kl", radii, beta=betas, information_gain=gains, noise_variance=noise_variance, sup_norm=sup_norm
    )
    regret, without_exploring = (benchmark.cumulative_regret(f, "kl", radii, b, seed=0) for b in (betas, 0 * betas))
    assert ((regret > 0) & (regret < bound)).all()
    assert bound[-1] < without_exploring[-1] < 2 * sup_norm * steps


def test_the_regret_benchmark_draws_its_figure(tmp_path):
    benchmark.main(tmp_path / "bound.png", steps=3, n_functions=1)
    assert (tmp_path / "bound.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: theory.regret_bound("kl", 0.5, **SETTINGS), "one radius per step"),
        (lambda: theory.regret_bound("kl", [-1], **SETTINGS), "radius must be"),
        (lambda: theory.regret_bound("kl", [1], **SETTINGS | {"beta": [1, 2]}), "one per radius"),
        (lambda: theory.regret_bound("kl", [1], **SETTINGS | {"sup_norm": -1}), "sup_norm"),
        (lambda: theory.information_gain_bound(torch.eye(2), 3, 0), "noise_variance"),
        (lambda: theory.information_gain_bound(torch.eye(2), 0, 1), "steps"),
        (lambda: theory.information_gain_bound(torch.ones(2, 3), 3, 1), "square"),
        (lambda: theory.confidence_beta(1, 1, delta=95), "delta"),
        (lambda: theory.radius_within_l1("kl", 2), "below 2"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
