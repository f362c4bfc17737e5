"""The scores and the errors of benchmarks/suite.py."""

import json

import numpy as np
import pandas as pd
import pytest
import scipy.stats

from benchmarks import suite


def runs(**by_problem):
    rows = [(name, "answer", *pair) for name, values in by_problem.items() for pair in enumerate(values)]
    return pd.DataFrame(rows, columns=[*suite.RUN, "final"])


def test_a_ratio_is_a_geometric_mean_of_floored_means_over_the_shared_problems():
    found = suite.log_ratio(runs(a=[1, 3], b=[0, 0], c=[5, 5]), runs(a=[1, 1], b=[0.008, 0.008]), "final")
    assert np.exp(found.value) == pytest.approx((2 / 8) ** 0.5)


def test_errors_are_paired_where_seeds_are_shared():
    values = np.random.default_rng(0).lognormal(size=16)
    assert suite.log_ratio(runs(a=2 * values), runs(a=values), "final").error == pytest.approx(0, abs=1e-12)
    apart = suite.log_ratio(runs(a=2 * values), runs(a=values).assign(seed=range(16, 32)), "final")
    assert apart.error == pytest.approx(2**0.5 * scipy.stats.sem(values) / values.mean())
    assert np.isnan(suite.log_ratio(runs(a=values), runs(a=[1.0]), "final").error)


def test_a_report_scores_known_advice(tmp_path, capsys):
    truth = suite.truth_of("kink_1", tmp_path)
    best, poor = {"x1": truth.peaks[0, 0]}, {"x1": 0.0}
    value, regret, unit = truth.values([poor]).item(), truth.regret(poor), truth.random_regret
    choice = {"parameters": poor, "interval": [value + 1, value + 3], "possible_gain": regret / 2}
    choice["leaders"] = [(poor, 0.7, 1), (best, 0.3, 1)]
    played = [{"seed": seed, "decisions": [poor] * 3, "advice": [[choice]]} for seed in (0, 1)]
    (tmp_path / "kink_1.outcomes.0.json").write_text(json.dumps(played))
    scores = suite.scores_of(tmp_path, tmp_path)
    expected = {
        "cumulative": regret,
        "final": regret,
        "winkler": 42,
        "pinball": 0.95 * regret / 2,
        "held": 0,
        "within": 0,
    }
    assert (unit * scores.runs[list(expected)].mean()).to_dict() == pytest.approx(expected)
    assert scores.claims.groupby("chance")["true"].mean().to_dict() == {0.3: 1, 0.7: 0}
    suite.report(tmp_path, tmp_path, tmp_path / "figure.png")
    suite.compare(tmp_path, [tmp_path])
    assert "| Cumulative regret, one goal | outcomes | 1.00 ± 0.00 |" in capsys.readouterr().out
