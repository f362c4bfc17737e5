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


def test_no_flip_is_marked_between_choices_that_the_data_cannot_tell_apart():
    long = ["methyl 4-(4,4,5,5-tetramethyl-1,3,2-dioxaborolan-2-yl)benzoate, " + 6 * f"batch {i} " for i in "12"]
    optimizer = phidro.Optimizer({"k": phidro.Categorical(long)}, {"s": phidro.Categorical(long)}, "y", radius=0.5)
    cells = {(0, 0): 5.3, (0, 1): 4.8, (1, 0): 5, (1, 1): 5}
    optimizer.tell([{"k": long[k], "s": long[s], "y": y + d} for (k, s), y in cells.items() for d in (-2, 0, 2)])
    figure = plots.robustness(optimizer)
    assert not figure.axes[0].texts
    assert len(figure.axes[0].collections) == 2  # the bands
    shown = [*figure.subfigs[0].legends[0].texts[:2], *plots.weights(optimizer).axes[0].get_yticklabels()]
    letters = ["".join(text.get_text().split()) for text in shown]
    assert [sum("".join(name.split()) in each for each in letters) for name in long] == [2, 2]


def test_the_weights_plot_shows_both_distributions(study):
    reference, worst = plots.weights(study[0]).axes[0].containers
    choice = study[0].recommend()
    assert reference.datavalues.tolist() == pytest.approx(choice.reference_weights)
    assert worst.datavalues.tolist() == pytest.approx(choice.weights)


def test_the_progress_plot_shows_what_was_known_at_the_time(study):
    optimizer, sign = study
    axes = plots.progress(optimizer).axes[0]
    lines, [(choices, _, [bars])] = {line.get_label(): line for line in axes.lines}, axes.containers
    assert (sign * lines["Measured"].get_ydata()).max() > 2
    assert choices.get_ydata()[-1] == optimizer.recommend().value
    earlier = make(maximize=sign > 0)
    earlier.tell(optimizer.history[: int(choices.get_xdata()[0])])
    assert bars.get_segments()[0][:, 1].tolist() == pytest.approx(earlier.recommend().interval)
    assert lines["Another choice"].get_xdata()[0] == choices.get_xdata()[0]
    assert list(lines["Failed"].get_xdata()) == [61]


def test_predictions_leave_their_own_row_out_and_importance_finds_what_matters():
    units, points = dict.fromkeys("abz", phidro.Real(0, 1)), np.random.default_rng(0).random((60, 4))
    optimizer = phidro.Optimizer(units, {"c": phidro.Real(0, 1)}, {"y": phidro.Outcome(noise=0.01)}, radius=0)
    rows = [dict(zip("abzc", row, strict=True)) | {"y": 2 * row[0] + row[1] + row[3]} for row in points]
    optimizer.tell(rows)
    axes = plots.importance(optimizer).axes[0]
    shares = {
        name.get_text(): bar for name, bar in zip(axes.get_yticklabels(), axes.containers[0].datavalues, strict=True)
    }
    assert shares == pytest.approx({"a": 4 / 6, "b": 1 / 6, "c": 1 / 6, "z": 0}, abs=0.1)

    posterior = plots._posteriors(optimizer)["y"]
    gp = posterior.regression
    others = type(gp).of(gp.kernel, gp.points[:, 1:], gp.targets[:, 1:], gp.noise, gp.unwarp)
    expected = posterior.observations.in_units(others.mean(gp.points[:, :1])).item()
    assert plots.predictions(optimizer).axes[0].lines[0].get_ydata()[0] == pytest.approx(expected)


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
