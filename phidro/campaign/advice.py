"""Everything that the command says about a study, before it is put into words, JSON or a page."""

import json
import math
import warnings
from collections.abc import Hashable
from dataclasses import asdict, dataclass
from typing import Any, Self

from phidro.campaign.sheet import RowName, Sheet
from phidro.policy.filling import APART
from phidro.progress import counted
from phidro.space import Categorical, Row
from phidro.study import Optimizer, Recommendation
from phidro.study.answers import Answers, advised_alone
from phidro.study.optimizer import UNLIKELY

_CHECKED_ALONE = 5  # suspect rows; each takes a search of its own


@dataclass(frozen=True)
class Suspicion:
    """Some rows of the file that look mistyped, and the choice without them."""

    rows: list[RowName]
    reasons: list[str]
    changes_choice: bool | None  # None if that was not tried
    otherwise: Row | None


@dataclass(frozen=True)
class Advice:
    """``choices`` is the recommendation, or the frontier of several goals. ``kept`` is a value that it was to keep."""

    optimizer: Optimizer
    sheet: Sheet
    divergence: str
    fixed: Row
    kept: float | None
    choices: list[Recommendation]
    average: Recommendation | None  # the decision that is best on average, as the same ball judges it
    suspicions: list[Suspicion]

    @classmethod
    def of(cls, optimizer: Optimizer, sheet: Sheet, divergence: str, fixed: Row, **keep: float | None) -> Self:
        """``keep`` has the ``at_least`` and ``at_most`` of ``recommend``."""
        kept, average = next((value for value in keep.values() if value is not None), None), None
        several = sum(not each.is_limit for each in optimizer.state().objectives) > 1 and kept is None
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", UNLIKELY)
            choices = optimizer.frontier(fixed=fixed) if several else [optimizer.recommend(fixed=fixed, **keep)]
        if not several and kept is None:
            decision = advised_alone(optimizer.state().holding(fixed), Answers.best, 0)[0]
            agree = _gap(optimizer, decision, choices[0].parameters) <= APART / 25
            average = choices[0] if agree else optimizer.assess(decision, fixed=fixed)
        suspicions = _suspicions(
            optimizer, sheet, fixed, None if several else choices[0], kept is not None, bool(choices[0].suspects)
        )
        return cls(optimizer, sheet, divergence, fixed, kept, choices, average, suspicions)

    @property
    def is_frontier(self) -> bool:
        return not self.choices[0].leaders

    @property
    def meets_limits(self) -> bool:
        """Whether some choice is likelier than not to meet all the limits."""
        return max(choice.probability_feasible for choice in self.choices) >= 0.5

    @property
    def untested(self) -> dict[str, list[Hashable]]:
        """The levels without a result: those of contexts that can have weight, and those of parameters."""
        rows, untested = self.optimizer.state().history.finished, dict(self.choices[0].untested)
        for name, kind in self.optimizer.parameters.items():
            tried = {row[name] for row in rows}
            if isinstance(kind, Categorical) and (levels := [level for level in kind.levels if level not in tried]):
                untested[name] = levels
        return untested

    def as_json(self) -> str:
        """Return all of it. Rows are numbered as in the file, and a radius without limit is null."""

        def plain(choice: Recommendation) -> dict[str, Any]:
            suspects = [self.sheet.numbers[position] for position in choice.suspects]
            return asdict(choice) | {
                "suspects": suspects,
                "radius": choice.radius if choice.radius < math.inf else None,
            }

        history = self.optimizer.state().history
        counts = {state: len(getattr(history, state)) for state in ("finished", "pending", "failed")}
        whole = {
            "format": 1,
            "experiments": counts | {"skipped": len(self.sheet.skipped)},
            "divergence": self.divergence,
            "fixed": self.fixed,
            "meets_limits": self.meets_limits,
            "recommendation": None if self.is_frontier else plain(self.choices[0]),
            "best_on_average": self.average and plain(self.average),
            "frontier": list(map(plain, self.choices)) if self.is_frontier else None,
            "suspects": list(map(asdict, self.suspicions)),
            "untested": self.untested,
        }
        return json.dumps(whole, indent=2, ensure_ascii=False, allow_nan=False)


def _suspicions(
    optimizer: Optimizer, sheet: Sheet, fixed: Row, choice: Recommendation | None, own_radius: bool, suspected: bool
) -> list[Suspicion]:
    """Search again without each suspect row, and without all, since two wrong rows can each cover for the other."""
    state = optimizer.state()
    [reasons] = advised_alone(state, lambda answers: answers.suspects) if suspected else [{}]
    groups, suspicions = [[position] for position in reasons] + [list(reasons)] * (len(reasons) > 1), []
    for group in counted(groups, "Checking suspect rows, step"):
        changes = otherwise = None
        if choice is not None and (len(group) > 1 or len(reasons) <= _CHECKED_ALONE):
            other = state.fork([row for position, row in enumerate(state.history.rows) if position not in group])
            if all(other.counts):
                [otherwise] = advised_alone(other.holding(fixed), Answers.best, choice.radius if own_radius else None)
            changes = otherwise is None or _gap(optimizer, otherwise, choice.parameters) > APART
        its_reasons = reasons[group[0]] if len(group) == 1 else []
        suspicions.append(Suspicion([sheet.numbers[position] for position in group], its_reasons, changes, otherwise))
    return suspicions


def _gap(optimizer: Optimizer, first: Row, second: Row) -> float:
    return optimizer.state().history.decisions.encode([first, second]).diff(dim=0).abs().max().item()
