import numpy as np
import pytest
import scipy.optimize
import torch
from botorch.acquisition import qSimpleRegret
from hypothesis import given
from hypothesis import strategies as st

import phidro
from phidro import WassersteinBall
from phidro.ambiguity import stacked
from tests.gps import make_gp, rand


def transport(prices, equalities, totals, **inequality):
    tight = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}
    return scipy.optimize.linprog(
        prices.flatten(), A_eq=equalities, b_eq=totals.tolist(), options=tight, **inequality
    ).fun


def linear_program(values, weights, cost, radius):
    n = len(values)
    return transport(
        np.tile(values, n), np.kron(np.eye(n), np.ones(n)), weights, A_ub=cost.numpy().reshape(1, -1), b_ub=[radius]
    )


def distance(weights, reference, cost):
    ones, eye = np.ones(len(cost)), np.eye(len(cost))
    margins = np.vstack([np.kron(eye, ones), np.kron(ones, eye)])[:-1]
    return transport(cost.numpy(), margins, np.r_[reference, weights][:-1])


@given(
    st.integers(1, 14),
    st.sampled_from([1, 2, 12, "any cost"]),
    st.sampled_from([1e-7, 1e-3, 0.05, 0.3, 5.0]),
    st.booleans(),
    st.integers(0, 10**6),
)
def test_the_worst_case_is_that_of_the_linear_program_and_its_weights_are_in_the_ball(n, d, radius, ties, seed):
    def draw(*shape, offset):
        numbers = rand(*shape, seed=seed + offset)
        return (3 * numbers).round() / 3 if ties else numbers

    contexts, values, weights = draw(n, 1 if d == "any cost" else d, offset=0), draw(3, n, offset=1), draw(n, offset=2)
    weights[0] += 0.1
    own = draw(n, n, offset=3).fill_diagonal_(0) if d == "any cost" else None
    cost = (contexts[:, None] - contexts).norm(dim=-1) if own is None else own
    ball = WassersteinBall(contexts, radius, weights, own)
    for sign in (1, -1):
        worst = ball.worst_case(values, maximize=sign == 1)
        for row, value, q in zip(values, worst.value, worst.weights, strict=True):
            assert value == pytest.approx(sign * linear_program(sign * row, ball.weights, cost, radius), abs=1e-8)
            assert q.min() >= 0
            assert q.sum() == pytest.approx(1)
            assert distance(q, ball.weights, cost) <= radius + 1e-9


@pytest.mark.parametrize("d", [1, 3])
def test_a_hundred_contexts_in_any_units_and_many_rows(d):
    contexts, values = rand(100, d), rand(700, 100, seed=1)
    ball = WassersteinBall(1e6 + 1e3 * contexts, 50, rand(100, seed=2))
    worst = ball.worst_case(5e3 + 1e-3 * values).value
    for row in (0, 699):
        expected = linear_program(values[row], ball.weights, (contexts[:, None] - contexts).norm(dim=-1), 0.05)
        assert (worst[row] - 5e3) * 1e3 == pytest.approx(expected, abs=1e-8)


def test_a_cost_for_each_column_scales_the_distance():
    contexts, values, scales = rand(9, 3), rand(4, 9, seed=1), torch.tensor([2, 0, 0.5]).double()
    table = ((contexts[:, None] - contexts) * scales).norm(dim=-1)
    worst = [WassersteinBall(contexts, 0.1, cost=cost).worst_case(values).value for cost in (scales, table)]
    torch.testing.assert_close(*worst)


@pytest.mark.parametrize("radius", [0.02, 0.2, 5.0])
@pytest.mark.parametrize("ground", ["plane", "six dimensions", "any cost", "levels", "twins"])
def test_a_study_with_many_contexts_stays_in_the_ball_and_finds_nearly_all_of_the_loss(ground, radius, monkeypatch):
    monkeypatch.setattr("phidro.ambiguity.wasserstein._MOST_PAIRS", 1000)  # so that the linear program stays small
    contexts, weights = rand(120, 6 if ground == "six dimensions" else 2), rand(120, seed=1) * (torch.arange(120) < 90)
    contexts = (4 * contexts).round() / 4 if ground == "twins" else contexts
    cost = (contexts[:, None] - contexts).norm(dim=-1)
    own = {"any cost": cost * (1 + rand(120, 120, seed=2)), "levels": 1 - torch.eye(120).double()}.get(ground)
    values = torch.cat([torch.sin(4 * rand(6, contexts.shape[1], seed=3) @ contexts.T), 0 * weights[None]])
    ball = WassersteinBall(1e3 + contexts, radius, weights, own)
    searched = stacked([ball], torch.device("cpu"))
    assert searched.work < ball.work
    found, exact, mean = searched.worst_case(values[None]), ball.worst_case(values).value, values @ ball.weights
    assert (found.value[0] >= exact - 1e-12).all()
    assert (found.value[0] - exact).sum() <= 0.05 * (mean - exact).sum()
    assert found.weights.min() >= 0
    torch.testing.assert_close(found.weights.sum(-1), torch.ones(1, 7).double())
    assert distance(found.weights[0, 0], ball.weights, cost if own is None else own) <= radius + 1e-9
    assert torch.equal(searched.worst_case(values[None, 2:3]).weights > 0, found.weights[:, 2:3] > 0)


@pytest.mark.gpu
def test_many_contexts_on_a_gpu(device):
    ball, values = WassersteinBall(rand(120, 2), 0.1), rand(1, 3, 120, seed=1)
    on_cpu, on_gpu = (stacked([ball], v.device).worst_case(v).value for v in (values, values.to(device)))
    torch.testing.assert_close(on_gpu.cpu(), on_cpu, atol=1e-4, rtol=0)


def test_edges_gradients_and_vmap():
    contexts, values = [[0.0], [1.0], [4.0]], torch.tensor([[3, 2, -9], [1, 1, 1], [0, torch.nan, 1]])
    ball = WassersteinBall(contexts, 0.3, [1, 1, 0])
    worst = ball.worst_case(values)
    assert worst.value.dtype == torch.float32
    assert worst.value[:2].tolist() == pytest.approx([2.5 - 0.1 * 11, 1])  # a tenth goes from 1 to 4
    assert worst.weights[1].tolist() == [0.5, 0.5, 0]
    assert worst.value[2].isnan()
    assert [ball.with_radius(r).worst_case(values[0]).value for r in (0, torch.inf)] == [2.5, -9]
    assert ball.reachable.all()
    assert ball.with_radius(0).reachable.tolist() == [True, True, False]
    assert ball.worst_case(values[:0]).value.shape == (0,)
    slopes = torch.vmap(torch.func.grad(lambda v: ball.worst_case(v).value))(values[:2])
    torch.testing.assert_close(slopes, worst.weights[:2])


@pytest.mark.parametrize(
    ("cost", "message"), [(torch.zeros(2, 3), "2 x 2"), ([[0, -1], [1, 0]], "negative"), (torch.ones(2, 2), "diagonal")]
)
def test_a_wrong_cost_is_named(cost, message):
    with pytest.raises(ValueError, match=message):
        WassersteinBall([[0], [1]], 0.1, cost=cost)


def test_every_class_takes_it_and_agrees_with_the_tv_ball_that_it_equals():
    model, contexts, X = make_gp(), rand(6, 1), rand(4, 1, 2, seed=1)
    balls = WassersteinBall(contexts, 0.2, cost=1 - torch.eye(6)), phidro.PhiBall(contexts, "tv", 0.4)

    def scores(ball):
        torch.manual_seed(0)
        classes = [phidro.RobustPosteriorMean, phidro.RobustUpperConfidenceBound, phidro.RobustAverageConfidenceBound]
        functions = [each(model, ball) for each in classes] + [phidro.RobustThompsonSampling(model, ball, seed=0)]
        functions.append(qSimpleRegret(phidro.RobustModel(model, ball)))
        lookahead = phidro.RobustKnowledgeGradient(model, ball, [[0, 0], [1, 1]], decisions=X[:, 0])
        x, samples = X.clone().requires_grad_(), rand(5, 12, 2)
        values = torch.stack([function(x) for function in functions])
        risks = phidro.PhiRiskMeasure(ball)(samples[..., :1]), phidro.MultiOutputPhiRiskMeasure(ball)(samples)
        chosen = phidro.choose_context(model, ball, X[:, 0])
        return values, torch.autograd.grad(values.sum(), x), lookahead(rand(3, 1, 3)), chosen, risks

    torch.testing.assert_close(*map(scores, balls))
    with pytest.raises(ValueError, match="use RobustUpperConfidenceBound for a WassersteinBall"):
        phidro.DualUpperConfidenceBound(model, balls[0])
    with pytest.raises(ValueError, match="WassersteinBall"):
        phidro.worst_case([0, 1], "wasserstein", 0.1)


def study(contexts, **settings):
    return phidro.Optimizer({"x": phidro.Real(0, 1)}, contexts, "y", divergence="wasserstein", **settings)


def test_in_a_study_the_adversary_reaches_all_of_the_declared_range():
    # y = -(x - t)² for t = (c - 100) / 100, seen at t = 0.5. A fifth of the mass can go to either end.
    optimizer = study({"c": phidro.Real(100, 200)}, radius=0.1, reference=[{"c": 150}])
    optimizer.tell([{"x": x / 5, "c": 100 + 20 * t, "y": -((x / 5 - t / 5) ** 2)} for x in range(6) for t in range(6)])
    choice = optimizer.assess({"x": 0.4})
    weights = {row["c"]: weight for row, weight in zip(choice.contexts, choice.weights, strict=True) if weight}
    assert weights == pytest.approx({150: 0.8, 200: 0.2})
    assert choice.value == pytest.approx(-0.8 * 0.1**2 - 0.2 * 0.6**2, abs=3e-3)
    assert optimizer.recommend().parameters["x"] == pytest.approx(0.5, abs=0.03)


def test_in_a_study_two_levels_are_as_far_apart_as_the_ends_of_a_range():
    contexts = {"site": phidro.Categorical(["a", "b"]), "n": phidro.Integer(10, 14)}
    optimizer = study(contexts, radius=0.25, reference=[{"site": "a", "n": 10}], choose_context=True)
    cells = [(x, site, n) for x in (0, 0.5, 1) for site in "ab" for n in (10, 12, 14)]
    optimizer.tell([{"x": x, "site": site, "n": n, "y": x - (site == "b") - (n - 10) / 4} for x, site, n in cells])
    choice = optimizer.assess({"x": 1})  # the corner loses 2 at a distance of the root of 2
    assert choice.value == pytest.approx(1 - 2 * 0.25 / 2**0.5, abs=0.02)
    assert len({tuple(row.values()) for row in optimizer.ask(3)}) == 3


@pytest.mark.parametrize("radius", ["schedule", "value:0.95"])
def test_a_rule_that_needs_phi_is_refused_at_once(radius):
    with pytest.raises(ValueError, match="wasserstein has no phi"):
        study({"c": phidro.Real(0, 1)}, radius=radius)
