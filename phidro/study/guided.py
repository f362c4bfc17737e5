"""The rules that follow a model: by a method's own parts, by the bound, and by the bound and a look-ahead in turn."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import torch
from torch import Tensor

from phidro.acquisition.analytic import BETA, average_bound
from phidro.acquisition.lookahead import Contest, contenders, context_scores, information
from phidro.ambiguity import AmbiguitySet
from phidro.gp import ContextGP
from phidro.kernels import largest_differences
from phidro.memory import map_blocks
from phidro.space import Score
from phidro.study.belief import Belief
from phidro.study.history import ROUNDING
from phidro.study.recommendation import APART
from phidro.study.rules import Pick, Unfinished

# One result seldom unseats a leader, though a few together would. So each is scored as if it were this many alike.
_HORIZON = 9
_SETTLED, _DOUBTING = 6, 9.0  # the fewest like decisions in a row after which the bound is widened, and its beta then


@dataclass(frozen=True)
class Guided:
    """Takes x by the acquisition function and then c, as if the earlier experiments had turned out as expected."""

    belief: Belief
    ambiguity: AmbiguitySet

    @property
    def repeats(self) -> bool:
        return self.belief.domain.space.size < torch.inf  # beside a real value there is always another

    @classmethod
    def after(cls, unfinished: Sequence[Unfinished], belief: Belief) -> Self:
        """Return the rule that allows for pending and failed experiments."""
        placed = [torch.cat([x, context]) for x, context, _ in unfinished if context is not None]
        rule = cls(belief.fantasize(torch.stack(placed)) if placed else belief, belief.ambiguity())
        for x, context, _ in unfinished:
            rule = rule.condition(Pick(x, None)) if context is None else rule
        return rule

    @cached_property
    def gp(self) -> ContextGP:
        return self.belief.gp(self.ambiguity.contexts)

    def rank(self, crowded: list[Tensor]) -> Tensor:
        score = self._decision_score()
        if self.repeats and crowded:
            score = _with_repeats_costing(score, torch.stack(crowded), self.belief.results.decisions[-256:])
        candidates = self.belief.rank(score, exploring=True)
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

    def _decision_score(self) -> Score:
        acquisition = self.belief.method.acquisition
        assert acquisition is not None
        return self.belief.score(acquisition(self.belief.model, self.ambiguity))

    def _context_scores(self, x: Tensor) -> Tensor:
        return self.belief.method.context(self.belief.model, self.belief.ball, x)


class Bounded(Guided):
    """The default where the environment sets the contexts: x by the bound on its average."""

    def _decision_score(self) -> Score:
        return self._in_blocks(partial(average_bound, self.gp, self.ambiguity, beta=self._beta))

    @property
    def _beta(self) -> float:
        """A narrow bound can repeat a lesser peak for good. The wait for a wide one grows, so its cost is small."""
        wait = max(_SETTLED, len(self.belief.points) // 5)
        latest = self.belief.points[-wait:, : self.belief.domain.space.width]
        return _DOUBTING if len(latest) == wait and latest.std(0).max() < APART / 2 else BETA

    def _context_scores(self, x: Tensor) -> Tensor:
        return self._of_options(self._about(x)[0])

    def _about(self, x: Tensor) -> tuple[Tensor, bool]:
        return context_scores(self.gp, self.ambiguity, x, self.belief.ball.contexts[self._options])

    def _in_blocks(self, score: Callable[[Tensor], Tensor]) -> Score:
        return Score(lambda X: map_blocks(score, X[:, 0], self.gp.block_size))

    @cached_property
    def _options(self) -> Tensor:
        """The positions of the contexts that are scored: all those in reach or, of very many, some at random."""
        [options], most = self.belief.ball.reachable.nonzero(as_tuple=True), max(self.gp.n_experiments // 32, 32)
        return options if len(options) <= most else options[torch.randperm(len(options), device="cpu")[:most]]

    def _of_options(self, scores: Tensor) -> Tensor:
        return scores.new_full((len(self.belief.ball.contexts),), -1).index_copy_(0, self._options, scores)


class LookAhead(Bounded):
    """The default where contexts are chosen. Every other experiment is the (x, c) that best tells the leaders apart.

    The bound's turns find new contenders, which a look-ahead among the known ones would miss. A turn on which the
    bound offers only the leader again would say little about where its peak lies, so that goes to the look-ahead too,
    unless a context has been overlooked.
    """

    _beta = BETA

    def rank(self, crowded: list[Tensor]) -> Tensor:
        if not self._looks_ahead:
            return self._hopefuls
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
        return super().rank([])

    @cached_property
    def _contest(self) -> Contest:
        plain = self._in_blocks(lambda x: self.ambiguity.worst_case(self.gp.typical(x)).value)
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
