"""What a GPU would be asked to do, counted on a simulated one: 50 rows, 256 contexts and 8 candidates."""

from collections import Counter
from collections.abc import Callable
from functools import partial

import phidro
from benchmarks.timing import example_gp, example_study, uniform, with_gradient
from phidro.study.guided import Bounded
from tests.simulated_device import counting


def counts(work: Callable[[], object], warm: bool = True) -> Counter:
    """Return the kernels, the reads and the uploads of one call."""
    if warm:
        work()
    with counting() as counted:
        work()
    return counted


def evaluation(divergence: str, in_a_study: bool = False) -> Counter:
    """Count the default acquisition function and its gradient: the public class, or the warped one of a study."""
    if in_a_study:
        study = example_study(50, 256, divergence=divergence, device="sim")
        function = Bounded.after([], study._knowledge.belief(study._knowledge.ball()[0]))._decision_score()
    else:
        ball = phidro.PhiBall(uniform(256, 1, device="sim"), divergence, 0.5)
        function = phidro.RobustAverageConfidenceBound(example_gp(50, device="sim"), ball)
    return counts(partial(with_gradient, function, uniform(8, 1, 3, seed=3, device="sim")))


def report() -> None:
    """Print a row for each kind of work."""
    rows = {f"`RobustAverageConfidenceBound`, `{name}`": evaluation(name) for name in ("chi2", "cvar", "tv", "kl")}
    rows["The same within `Optimizer`, `chi2`"] = evaluation("chi2", in_a_study=True)
    for name, method in {"default": None, "`dual`": phidro.Method(acquisition=phidro.DualUpperConfidenceBound)}.items():
        rows[f"A whole {name} `ask`"] = counts(example_study(50, 256, method=method, device="sim").ask, warm=False)
    print("\n| Work | Kernels | Reads | Uploads |\n|---|---|---|---|")
    for title, counted in rows.items():
        print(f"| {title} | {counted['kernel']:,} | {counted['read']} | {counted['upload']} |")
