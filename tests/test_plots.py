import io

import numpy as np
import pytest
from scipy.optimize import brentq

import phidro
from phidro import plots
from tests.study.test_optimizer import LEVELS, grid_rows, make, two_peaks


@pytest.fixture(scope="module", params=[1, -1], ids=["maximise", "minimise"])
def study(request):
    optimizer = make(maximize=request.param > 0)
    optimizer.tell(
        [*grid_rows(lambda row: request.param * two_peaks(row)), {"x": 0, "y": "failed"}, {"x": 1, "y": None}]
    )
    return optimizer, request.param


def test_the_radius_plot_marks_where_the_true_decision_flips(study):
    def lead(radius):
        values = [[two_peaks({"x": x} | context) for context in LEVELS] for x in (0.25, 0.75)]
        return phidro.worst_case(values, "chi2", radius).value.diff().item()

    [flip] = plots.robustness(study[0]).axes[0].texts
    assert flip.get_text().startswith("B to A")
    assert flip.xy == pytest.approx((brentq(lead, 0, 1), study[1]), abs=0.02)


def test_the_weights_plot_shows_both_distributions(study):
    reference, worst = plots.weights(study[0]).axes[0].containers
    choice = study[0].recommend()
    assert reference.datavalues.tolist() == pytest.approx(choice.reference_weights)
    assert worst.datavalues.tolist() == pytest.approx(choice.weights)


def test_the_progress_plot_follows_the_best_worst_case_and_not_the_best_row(study):
    optimizer, sign = study
    measured, best, failed = plots.progress(optimizer).axes[0].lines
    assert (sign * measured.get_ydata()).max() > 2
    assert (np.diff(sign * best.get_ydata()) >= 0).all()
    assert sign * best.get_ydata()[-1] == pytest.approx(two_peaks({"x": 8 / 11, "c": 1}), abs=0.03)
    assert list(failed.get_xdata()) == [61]


def test_users_words_are_drawn_as_they_are_and_many_values_are_binned():
    levels = ["$\\bad$", "_under", 3]
    optimizer = phidro.Optimizer(
        {"$x^$": phidro.Categorical(levels)},
        {"$c_$": phidro.Categorical(levels), "t": phidro.Real(0, 1)},
        "$ {$",
        radius=0,
    )
    optimizer.tell([{"$x^$": levels[i % 3], "$c_$": levels[i % 2], "t": i * i / 400, "$ {$": i} for i in range(20)])
    figure = plots.overview(optimizer)
    figure.savefig(io.BytesIO(), format="png", dpi=20)  # mathtext would fail on each of these
    [binned] = [axes for axes in figure.axes if axes.get_xlabel() == "t"]
    assert len(binned.containers[0]) <= 12
    assert binned.containers[0].datavalues.sum() == pytest.approx(1)
