"""What a GPU would be asked to do, counted on a simulated one: 50 rows, 256 contexts and 8 candidates."""

from collections import Counter
from collections.abc import Callable
from functools import partial

import phidro
from benchmarks.timing import example_gp, example_study, uniform, with_gradient
from phidro.criteria import BETA
from phidro.policy.rules import UpperConfidenceBound
from phidro.study.answers import advised_alone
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
        recommender = advised_alone(study.state(), lambda answers: answers.recommender)
        score = UpperConfidenceBound(recommender.task, recommender.models)._bound(BETA, caution=0.0)
        return counts(partial(with_gradient, score, uniform(1, 8, 3, seed=3, device="sim")))
    ball = phidro.PhiBall(uniform(256, 1, device="sim"), divergence, 0.5)
    function = phidro.RobustAverageConfidenceBound(example_gp(50, device="sim"), ball)
    return counts(partial(with_gradient, function, uniform(8, 1, 3, seed=3, device="sim")))


def whole_ask(studies: int, **settings: object) -> Counter:
    """Count one ``ask_each`` with its fits, after another study has left its constants on the device."""
    example_study(50, 256, device="sim", **settings).ask()
    optimizers = [example_study(50, 256, device="sim", seed=seed, **settings) for seed in range(studies)]
    return counts(partial(phidro.ask_each, optimizers), warm=False)


def report() -> None:
    """Print a row for each kind of work."""
    rows = {f"`RobustAverageConfidenceBound`, `{name}`": evaluation(name) for name in ("chi2", "cvar", "tv", "kl")}
    rows["The same within `Optimizer`, `chi2`"] = evaluation("chi2", in_a_study=True)
    rows["A whole default `ask`"], rows["The same for 64 studies"] = whole_ask(1), whole_ask(64)
    rows["A whole `dual` `ask`"] = whole_ask(1, method=phidro.Method(acquisition=phidro.DualUpperConfidenceBound))
    print("\n| Work | Kernels | Reads | Uploads |\n|---|---|---|---|")
    for title, counted in rows.items():
        print(f"| {title} | {counted['kernel']:,} | {counted['read']} | {counted['upload']} |")
