import json
import math
from pathlib import Path

import pytest
import torch

import phidro
from phidro.divergences import power
from tests.oracles import NAMES, TABLE, JensenShannon, Retyped, divergence_named, dual_value, spent

CASES = json.loads((Path(__file__).parent / "worst_case.json").read_text())
RADII = [1e-10, 1e-4, 0.3, 1.9, 25, 1e6, 1e12]


def double(data):
    return torch.tensor(data, dtype=torch.float64)


def awkward_problem(seed, n):
    """Rows with a minimum of 0 and a range of at most 1, and weights, with every hard feature in some combination."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.rand(12, n, generator=generator, dtype=torch.float64)
    values[1:3] = (values[1:3] * 3).round()
    values[3] = 0.5
    values[4:6] = values[4:6] ** 20
    values[6] = 1 - values[6] ** 20
    values[7:10, 0] = -1
    values[9, n // 2] = -1
    values[10, -1] = -1
    values -= values.amin(-1, keepdim=True)
    weights = torch.rand(n, generator=generator, dtype=torch.float64) ** (1, 1, 1, 12)[seed % 4] + 1e-30
    if n > 1:
        weights[0] = (weights[0], 0.0, 1e-18, 1e-18)[seed % 4]
    if n > 2 and seed % 3 == 0:
        weights[-1] = 0
    return values / values.amax(-1, keepdim=True).clamp(min=1), weights / weights.sum()


@pytest.mark.parametrize("own", [False, True], ids=["built_in", "own"])
@pytest.mark.parametrize("name", NAMES)
def test_matches_the_reference_table_with_the_weights_as_gradient(name, own):
    for case in CASES:
        values = double(case["values"]).requires_grad_()
        span = max(case["values"]) - min(case["values"])
        for radius, expected in zip(case["radii"], case["worst_case"][name], strict=True):
            result = phidro.worst_case(values, Retyped(name) if own else name, radius, case["weights"])
            assert abs(result.value.item() - expected) <= 1e-8 * span, (case["name"], radius)
            [gradient] = torch.autograd.grad(result.value, values)
            assert gradient.isfinite().all()
            assert torch.equal(gradient, result.weights)


@pytest.mark.parametrize("name", TABLE)
@pytest.mark.parametrize(("seed", "n"), [(0, 7), (1, 5), (2, 2), (3, 40), (6, 600), (5, 1)])
def test_weights_in_the_ball_and_duals_certify_the_value(name, seed, n):
    values, p = awkward_problem(seed, n)
    previous = values @ p
    for radius in RADII:
        result = phidro.worst_case(values, divergence_named(name), radius, p)
        assert (result.weights >= 0).all()
        assert (result.weights.sum(-1) - 1).abs().max() < 1e-12
        assert (spent(name, result.weights, p) <= radius * (1 + 1e-9) + 1e-13).all(), radius
        assert ((result.weights * values).sum(-1) - result.value).abs().max() < 1e-12
        assert (dual_value(name, values, p, radius, result.lam, result.b) - result.value).abs().max() < 1e-8, radius
        assert (result.value >= 0).all()
        assert (result.value <= previous + 1e-9).all()
        previous = result.value


@pytest.mark.parametrize("name", [*NAMES, "jensen_shannon"])
@pytest.mark.parametrize(("seed", "radius"), [(0, 0.3), (1, 1e-10), (2, 1e12), (3, 0.01)])
def test_shift_scale_order_and_splitting_act_as_they_should(name, seed, radius):
    values, p = awkward_problem(seed, 9)

    def solve(v, w, maximize=True):
        return phidro.worst_case(v, divergence_named(name), radius, w, maximize).value

    expected = solve(values, p)
    order = torch.randperm(9, generator=torch.Generator().manual_seed(seed))
    halves = torch.cat([p[:1] * 0.25, p[1:], p[:1] * 0.75])
    for actual in [
        solve(values * 1e-12, p) / 1e-12,
        solve((values - 3) * 1e14, p * 1e9) / 1e14 + 3,
        solve(values[:, order], p[order]),
        solve(torch.cat([values, values[:, :1]], -1), halves),
        -solve(-values, p, maximize=False),
    ]:
        torch.testing.assert_close(actual, expected, atol=1e-8, rtol=0)


def test_chi2_moves_mass_to_a_minimum_of_weight_1e_minus_18():
    # With two contexts the mass moved is sqrt(radius p (1 - p)).
    result = phidro.worst_case(double([0, 1]), "chi2", 1e12, [1e-18, 1])
    assert result.value.item() == pytest.approx(1 - 1e-3, abs=1e-10)


def test_kl_is_right_for_density_weights_that_underflow():
    # Tilting N(0, 1) by c² gives N(0, v), whose divergence is (v - 1 - ln v) / 2.
    contexts = torch.linspace(-40, 40, 161, dtype=torch.float64)
    variance = -phidro.worst_case(-(contexts**2), "kl", 1.0, (-(contexts**2) / 2).exp()).value.item()
    assert (variance - 1 - math.log(variance)) / 2 == pytest.approx(1, abs=1e-8)


@pytest.mark.parametrize("radius", [0.01, 0.3])
def test_jensen_shannon_matches_a_convex_solver(radius):
    values, p = [3.0, -1.0, 0.5, 2.0, -2.0], double([0.4, 0.1, 0.2, 0.3, 0.0]).numpy()
    cp = pytest.importorskip("cvxpy")
    q = cp.Variable(5, nonneg=True)
    distance = cp.sum(cp.rel_entr(q, (p + q) / 2) + cp.rel_entr(p, (p + q) / 2))
    expected = cp.Problem(cp.Minimize(q @ values), [cp.sum(q) == 1, distance <= radius]).solve(solver="CLARABEL")
    assert phidro.worst_case(values, JensenShannon(), radius, p).value.item() == pytest.approx(expected, abs=1e-5)


def test_a_phi_with_a_slope_at_one_gives_the_same_value():
    class PlainKL(phidro.Divergence):
        def phi(self, t):
            return t * t.log()

        def conjugate(self, s):
            return (s - 1).exp()

    values, p = awkward_problem(0, 7)
    with torch.inference_mode():
        actual = phidro.worst_case(values, PlainKL(), 0.2, p).value
    torch.testing.assert_close(actual, phidro.worst_case(values, "kl", 0.2, p).value, atol=1e-9, rtol=0)


def test_a_subclass_of_a_built_in_is_solved_with_its_own_phi():
    class Doubled(phidro.CressieRead):
        def phi(self, t):
            return 2 * super().phi(t)

        def conjugate(self, s):
            return 2 * super().conjugate(s / 2)

    assert phidro.worst_case([0, 1, 2, 3, 10], Doubled(2), 1).value.item() == pytest.approx(0.635, abs=1e-3)


@pytest.mark.parametrize("name", NAMES)
def test_gradient_matches_finite_differences(name):
    values = torch.randn(2, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0), requires_grad=True)
    assert torch.autograd.gradcheck(lambda v: phidro.worst_case(v, name, 0.2, [1, 2, 3, 4, 5, 6]).value, values)


@pytest.mark.parametrize("name", ["chi2", "tv", "hellinger"])
def test_many_rows_in_float32_agree_with_single_rows(name):
    values = torch.randn(30, 40, 300, generator=torch.Generator().manual_seed(0)).transpose(0, 1)
    result = phidro.worst_case(values, name, 0.4, torch.arange(300))
    assert result.weights.shape == (40, 30, 300)
    assert {result.value.dtype, result.weights.dtype, result.lam.dtype, result.b.dtype} == {torch.float32}
    for row in range(40):
        alone = phidro.worst_case(values[row, -4:].double(), name, 0.4, torch.arange(300))
        torch.testing.assert_close(result.value[row, -4:], alone.value.float())


def test_no_rows_give_an_empty_result():
    assert phidro.worst_case(torch.empty(0, 3), "kl", 1).value.shape == (0,)


@pytest.mark.parametrize("maximize", [True, False])
def test_duals_at_the_two_limits(maximize):
    values = double([1, 2, 6])
    nominal = phidro.worst_case(values, "kl", 0, maximize=maximize)
    assert (nominal.value.item(), nominal.lam.item(), nominal.b.item()) == pytest.approx((3, math.inf, 3))
    worst = 1 if maximize else 6
    for name, radius in [("kl", 5), ("reverse_kl", math.inf)]:
        extreme = phidro.worst_case(values, name, radius, maximize=maximize)
        assert (extreme.value.item(), extreme.lam.item(), extreme.b.item()) == (worst, 0, worst)


@pytest.mark.parametrize("name", ["chi2", "kl", "cressie_read:3"])
def test_an_unreachable_context_has_no_effect_however_extreme(name):
    result = phidro.worst_case(double([1, 2, -1e300]), name, 0.1, [1, 1, 0])
    assert result.value == phidro.worst_case(double([1, 2]), name, 0.1).value
    assert result.weights[2] == 0


@pytest.mark.parametrize("name", [*NAMES, "jensen_shannon"])
@pytest.mark.parametrize("radius", [0, 0.2])
def test_a_value_that_is_not_finite_spoils_its_own_row_only(name, radius):
    values = double([[0, 1, 3], [0, math.nan, 3], [0, 1, math.inf], [-math.inf, 1, 3]])
    result = phidro.worst_case(values, divergence_named(name), radius)
    assert result.value[0] == phidro.worst_case(values[0], divergence_named(name), radius).value
    for part in (result.value, result.weights, result.lam, result.b):
        assert part[1:].isnan().all()
        assert not part[0].isnan().any()


def test_a_wrong_conjugate_is_an_error_not_an_answer():
    class Mistaken(JensenShannon):
        def conjugate(self, s):
            return s.expm1()

    with pytest.raises(phidro.ConvergenceError, match="conjugate"):
        phidro.worst_case([0, 1, 2, 10], Mistaken(), 0.1)


def test_rows_that_newton_leaves_unconverged_are_solved_again(monkeypatch):
    monkeypatch.setattr(power, "_MAX_STEPS", 1)
    monkeypatch.setattr(power, "_ACTIVE_SET_PASSES", 1)
    assert phidro.worst_case([0, 1, 2, 3, 10], "chi2", 1).value.item() == pytest.approx(0.635, abs=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"radius": -1}, "radius must be a number >= 0"),
        ({"radius": math.nan}, "radius must be a number >= 0"),
        ({"radius": None}, "radius must be one number"),
        ({"divergence": "chi"}, "Unknown divergence 'chi'; use one of chi2"),
        ({"divergence": "cressie_read:0.5"}, "k > 1"),
        ({"values": torch.empty(2, 0)}, "no contexts"),
        ({"values": torch.tensor(1.0)}, "one value per context"),
        ({"weights": [1, -1, 1]}, "negative"),
        ({"weights": [1, math.nan, 1]}, "NaN"),
        ({"weights": [0, 0, 0]}, "all zero"),
        ({"weights": [1, 1]}, "2 entries but there are 3 contexts"),
        ({"weights": [[1], [1], [1]]}, "give a vector"),
    ],
)
def test_bad_arguments_say_what_to_change(change, message):
    with pytest.raises(ValueError, match=message):
        phidro.worst_case(**{"values": [1, 2, 3], "divergence": "kl", "radius": 1, **change})
