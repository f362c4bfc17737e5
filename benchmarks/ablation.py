"""Take each choice of the default method out in turn, on the tuning half of the suite.

    python -m benchmarks.ablation results/ablation [NAME ...]

A variant plays only the kind of user that it bears on, with one goal and no limits. The command resumes.
"""

import sys
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from benchmarks import suite, suite_play
from phidro.criteria import PairwiseKnowledgeGradient
from phidro.surrogate import prior

SEEDS = range(100, 116)
_LANDSCAPES, _TABLES = r"^(?!.*(limit|goals)).*_\d+\.", r"^[a-z]+\."
_OUTCOMES, _ANSWER = f"{_LANDSCAPES}outcomes", f"{_LANDSCAPES}answer"
_HEDGED = PairwiseKnowledgeGradient.of


def _unhedged(*arguments: Any, hedged: bool) -> PairwiseKnowledgeGradient:
    return _HEDGED(*arguments)


VARIANTS: dict[str, tuple[str, dict[str, object]]] = {  # the runs, and what is replaced in phidro
    "default": (f"{_LANDSCAPES}|{_TABLES}", {}),
    "spread not tripled": (f"{_ANSWER}|{_TABLES}answer", {"policy.rules.SPREAD": 1.0}),
    "weights not hedged": (_ANSWER, {"criteria.PairwiseKnowledgeGradient.of": _unhedged}),
    "no own value": (_ANSWER, {"policy.rules.OWN_VALUE": 0.0}),
    "no gap term": (_ANSWER, {"policy.rules.GAP_VALUE": 0.0}),
    "no pessimism": (_OUTCOMES, {"policy.rules.PESSIMISM": 0.0}),
    "beta of 1.5": (f"{_OUTCOMES}|{_TABLES}outcomes", {"policy.rules.NARROW_BETA": 1.5}),
    "no narrow bends": (_OUTCOMES, {"surrogate.prior._REAL_PRIORS": [*prior._REAL_PRIORS[:-2], *[(-30.0, 0.1)] * 2]}),
    "no moved rows": (_OUTCOMES, {"surrogate.ensemble.MOVE": 0.0}),
    "no hidden peaks": (_OUTCOMES, {"decision.assessment.HIDDEN_PEAKS": 0.0}),
}


def play(name: str, folder: Path) -> None:
    pattern, replacements = VARIANTS[name]
    prior.shared_prior.cache_clear()
    with ExitStack() as stack:
        for target, replacement in replacements.items():
            stack.enter_context(patch(f"phidro.{target}", replacement))
        suite_play.main("suite_tuning", folder / name, SEEDS, pattern)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    results, names = Path(sys.argv[1]), sys.argv[2:] or list(VARIANTS)
    for each in dict.fromkeys(["default", *names]):
        play(each, results)
    suite.compare(results / "default", [results / each for each in names if each != "default"])
