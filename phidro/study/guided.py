"""The rules that follow a model: by a method's own parts, by the bound, and by the bound and a look-ahead in turn."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from phidro.acquisition.analytic import BETA
from phidro.acquisition.lookahead import Contest, contenders, context_scores, information
from phidro.ambiguity import AmbiguitySet
from phidro.gp import ContextGP
from phidro.kernels import largest_differences
from phidro.space import Score
from phidro.study.belief import Belief
from phidro.study.history import ROUNDING
from phidro.study.rules import APART, Pick, Unfinished
from phidro.study.tradeoffs import Combined

# One result seldom unseats a leader, though a few together would. So each is scored as if it were this many alike.
_HORIZON = 9
_SETTLED = 6  # the fewest like decisions in a row after which the bound may be widened
_MOVED = 0.2  # the share of the mass that the adversary must move for that
_DOUBTING = 9.0  # its beta then


@dataclass(frozen=True)
class Guided:
    """Takes x by the acquisition function and then c, as if the earlier experiments had turned out as expected."""

    belief: Belief
    ambiguity: AmbiguitySet

    @property
    def repeats(self) -> bool:
        return self.belief.domain.is_finite  # beside a real value there is always another

    @classmethod
    def after(cls, unfinished: Sequence[Unfinished], belief: Belief) -> Self:
        """Return the rule that allows for pending and failed experiments."""
        placed = [torch.cat([x, context]) for x, context, _ in unfinished if context is not None]
        rule = cls(belief.fantasize(torch.stack(placed)) if placed else belief, belief.ambiguity())
        for x, context, _ in unfinished:
            rule = rule.condition(Pick(x, None)) if context is None else rule
        return rule

    @cached_property
    def gps(self) -> list[ContextGP]:
        return self.belief.gps(self.ambiguity.contexts)

    @property
    def gp(self) -> ContextGP:
        """That of the first goal."""
        return self.gps[0]

    def rank(self, crowded: list[Tensor]) -> Tensor:
        candidates = self._placed(self._ranked(crowded))
        if self.repeats or not crowded:
            return candidates
        near = largest_differences(candidates, torch.stack(crowded)).amin(-1) <= 2 * ROUNDING  # once rounded
        return torch.cat([candidates[~near], candidates[near]])

    @torch.no_grad()
    def context_scores(self, x: Tensor) -> Tensor:
        scores, failures = self._context_scores(x), self.belief.failures
        return (
            scores
            if failures is None
            else scores - (failures.by_context(x[None])[0] > 0.5) * (scores.max() - scores.min() + 1)
        )

    def information(self, pick: Pick) -> float:
        return information(self.gp, self.ambiguity, pick.x, self.belief.ball.contexts[pick.context, None]).item()

    def condition(self, pick: Pick) -> Self:
        """An experiment whose context is not known is imagined in the one that the method would choose for it."""
        ball, (x, context) = self.belief.ball, pick
        if context is None:
            context = int(self.context_scores(x).where(ball.reachable, -torch.inf).argmax())
        return replace(self, belief=self.belief.fantasize(torch.cat([x, ball.contexts[context]])[None]))

    def _ranked(self, crowded: list[Tensor]) -> Tensor:
        score = self._decision_score()
        if self.repeats and crowded:
            score = _with_repeats_costing(score, torch.stack(crowded), self.belief.results.decisions[-256:])
        return self.belief.rank(score, exploring=True)

    def _placed(self, decisions: Tensor) -> Tensor:
        return decisions

    def _decision_score(self) -> Score:
        acquisition = self.belief.method.acquisition
        assert acquisition is not None
        return self.belief.score(acquisition(self.belief.models[0], self.ambiguity))

    def _context_scores(self, x: Tensor) -> Tensor:
        return self.belief.method.context(self.belief.models[0], self.belief.ball, x)


class Bounded(Guided):
    """The default, unless it looks ahead: x by the bound on its average, among those that could meet the limits.

    Several goals are weighed differently for each experiment.
    """

    def information(self, pick: Pick) -> float:
        return float(self._information(pick.x, pick.x[None], self.belief.ball.contexts[pick.context, None]))

    def _decision_score(self) -> Score:
        return self._combined(_DOUBTING if self._has_cause_to_doubt else BETA)

    def _combined(self, beta: float) -> Combined:
        belief, balls, turn = self.belief, [self.ambiguity] * len(self.belief.aims), len(self.belief.points) % 31
        tradeoff = belief.tradeoffs(self.gps, balls, turn + 1)[-1] if belief.n_goals > 1 else None
        return Combined(belief.aims, balls, self.gps, tradeoff, beta, caution=-(beta**0.5))

    def _placed(self, decisions: Tensor) -> Tensor:
        """With input noise a decision's worth rests on the settings around it, so the most telling one is run."""
        if (noise := self.belief.noise) is None:
            return decisions
        settings = self.belief.domain.nearest(noise.around(decisions[0]))
        ball, failures = self.belief.ball, self.belief.failures
        gains = self._information(decisions[0], settings, ball.contexts[self._options]) @ ball.weights[self._options]
        gains = gains if failures is None else gains * failures.is_safe(settings)
        return torch.cat([settings[gains.argsort(descending=True, stable=True)], decisions])

    @torch.no_grad()
    def _information(self, x: Tensor, settings: Tensor, contexts: Tensor) -> Tensor:
        """Return how far an experiment at each setting in each context would lower the variances of the values of x."""
        contests = [Contest.of(gp, self.ambiguity, x[None], maximize) for gp, maximize in self._doubts(x)]
        return torch.stack([contest.shifts(settings, contexts)[0].square() for contest in contests]).sum(0)

    def _doubts(self, x: Tensor) -> list[tuple[ContextGP, bool]]:
        """Return each GP and direction that matters at x. A target has both, and a limit that is sure to hold none."""
        doubts = []
        for aim in self.belief.aims:
            gp, sure = self.gps[aim.model], False
            if aim.wish.is_limit:
                value, margin = aim.estimate(gp, self.ambiguity, x[None], _DOUBTING)
                sure = bool(value - margin > aim.floor)
            doubts += [(gp, up) for up in ([] if sure else [aim.sign > 0] if aim.target is None else [True, False])]
        return doubts

    @property
    def _has_cause_to_doubt(self) -> bool:
        """Whether the search has settled on a decision whose worst case is far from the reference.

        The model lends the harm that contexts do there to other decisions, which a narrow bound may then never try.
        The wait grows with the study, so that doubt costs little.
        """
        wait = max(_SETTLED, len(self.belief.points) // 5)
        latest = self.belief.points[-wait:, : self.belief.domain.space.width]
        if len(self.belief.aims) > 1 or len(latest) < wait or latest.std(0).max() >= APART / 2:
            return False
        worst = self.ambiguity.worst_case(self.belief.aims[0].by_context(self.gp.typical(latest[-1:]))[0])
        return bool((worst.weights - self.ambiguity.weights).abs().sum() / 2 > _MOVED)

    def _context_scores(self, x: Tensor) -> Tensor:
        return self._of_options(self._about(x)[0])

    def _about(self, x: Tensor) -> tuple[Tensor, bool]:
        contexts = self.belief.ball.contexts[self._options]
        scores, overlooked = zip(
            *(context_scores(gp, self.ambiguity, x, contexts, up) for gp, up in self._doubts(x)), strict=True
        )
        return torch.stack(scores).sum(0), any(overlooked)

    @cached_property
    def _options(self) -> Tensor:
        """The positions of the contexts that are scored: all those in reach or, of very many, some at random."""
        [options], most = self.belief.ball.reachable.nonzero(as_tuple=True), max(self.gp.n_experiments // 32, 32)
        return options if len(options) <= most else options[torch.randperm(len(options), device="cpu")[:most]]

    def _of_options(self, scores: Tensor) -> Tensor:
        return scores.new_full((len(self.belief.ball.contexts),), -1).index_copy_(0, self._options, scores)


class LookAhead(Bounded):
    """The default for one goal where contexts are chosen.

    Every other experiment is the (x, c) that best tells the leaders apart.

    The bound's turns find new contenders, which a look-ahead among the known ones would miss. A turn on which the
    bound offers only the leader again would say little about where its peak lies, so that goes to the look-ahead too,
    unless a context has been overlooked.
    """

    _has_cause_to_doubt = False

    def rank(self, crowded: list[Tensor]) -> Tensor:
        if not self._looks_ahead:
            return self._placed(self._hopefuls)
        decisions = self._contest.decisions[: self.gp.n_experiments // len(self._options)]
        gains = self._gains(decisions)
        if self.belief.failures is not None:
            gains = gains * (1 - self.belief.failures.by_context(decisions)[:, self._options])
        return torch.cat([decisions[gains.amax(-1).argsort(descending=True, stable=True)], self._hopefuls])

    def information(self, pick: Pick) -> float:
        return float(self._context_scores(pick.x)[pick.context]) if self._looks_ahead else super().information(pick)

    def _context_scores(self, x: Tensor) -> Tensor:
        return self._of_options(self._gains(x[None])[0]) if self._looks_ahead else super()._context_scores(x)

    @cached_property
    def _looks_ahead(self) -> bool:
        its_turn = len(self.belief.points) % 2 == 0
        if not its_turn and self.belief.domain.is_enumerated:
            return False
        leader, *rivals = self._contest.decisions
        if its_turn or not rivals:
            return bool(rivals)
        return bool((self._hopefuls[0] - leader).abs().max() < APART) and not self._about(self._hopefuls[0])[1]

    @cached_property
    def _hopefuls(self) -> Tensor:
        return self._ranked([])

    @cached_property
    def _contest(self) -> Contest:
        plain = self._combined(beta=0)
        value, failures = self.belief.cautious(plain, plain, exploring=False), self.belief.failures
        decisions = contenders(self.belief.domain, self._hopefuls, value)
        if failures is None:
            return Contest.of(self.gp, self.ambiguity, decisions)
        safe = torch.cat([decisions[:1], decisions[1:][failures.is_safe(decisions[1:])]])  # the bound finds the edge
        return replace(Contest.of(self.gp, self.ambiguity, safe), values=value.at(safe))

    @torch.no_grad()
    def _gains(self, decisions: Tensor) -> Tensor:
        contest, contexts = self._contest, self.belief.ball.contexts[self._options]
        return contest.gains(_HORIZON**0.5 * contest.shifts(decisions, contexts))


def _with_repeats_costing(score: Score, planned: Tensor, tried: Tensor) -> Score:
    """Each planned run of a decision costs it 0.5% of the range of the scores.

    Runs that turn out as expected never unseat a leader. Its close rivals would get no part of a plate without this.
    """
    known = score.at(tried)
    cost = 0.005 * (known.max() - known.min())
    return Score(lambda X: score(X) - cost * (largest_differences(X[:, 0], planned) == 0).sum(-1))
