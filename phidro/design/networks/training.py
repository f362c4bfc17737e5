"""Training a policy: two kinds of network each get a trial, and the better one gets the rest of the time."""

import copy
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from rich.console import Console
from rich.progress import Progress
from torch import Tensor

from phidro.design.model.emulator import with_density
from phidro.design.model.likelihood import DesignModel, Likelihood
from phidro.design.model.prior import Prior
from phidro.design.networks.ascent import Ascent
from phidro.design.networks.history_network import HistoryNetwork
from phidro.design.networks.imitation import Imitation
from phidro.design.networks.mixture_filter import MixtureFilter, with_coordinates
from phidro.design.networks.network import Network
from phidro.design.networks.policy import NetworkPolicy
from phidro.design.networks.posterior_network import PARTICLES, PosteriorNetwork
from phidro.design.networks.training_bound import TrainingBound
from phidro.design.region import DesignSpace
from phidro.distributions import declared_support, finite_support
from phidro.seeding import next_seed, seeded

# The shares of training after which the static plan is settled, and each kind of network has had its trial.
_PLANNED, _ASCENDED, _IMITATED = 0.1, 0.2, 0.3
_EXCHANGE_SHARE = 0.05  # of the budget: the most that a further turn of the exchange may cost
_FEWEST_EXCHANGES, _MOST_EXCHANGES, _CHECKPOINTS = 4, 6, 3
_WORTH_A_MODEL = 0.2  # nats that a posterior network must lead by, since it is slower and needs more than its file
_MOST_BATCHES = 8  # of rollouts, to compare two networks
_PILOT = 2048  # outcomes that give their scale


def train_policy(
    prior: Prior,
    likelihood: Likelihood,
    bounds: Tensor,
    steps: int,
    *,
    seconds: float = 60.0,
    iterations: int | None = None,
    rollouts: int = 128,
    contrasts: int = 127,
    explore: bool | None = None,
    width: int = 64,
    progress: bool = True,
    seed: int = 0,
) -> NetworkPolicy:
    """Train a network to choose the designs of some steps so that together they teach most.

    Args:
        prior: a distribution over parameter vectors (p,), or a list of independent ones.
        likelihood: the distribution of one experiment's outcome, or a `Simulator`.
        bounds: (2, d), the box of the designs. Training runs on its device.
        steps: how many experiments there will be.
        seconds: the time for updates. The learning rate falls as it runs out. The search for a static plan and the
            comparisons of networks come on top.
        iterations: a number of updates, in place of the time. Only then does a seed always give the same policy.
        rollouts: simulated runs for each update.
        contrasts: other parameters weighed against each.
        explore: whether to try random designs at first, to escape local optima. By default, for discrete outcomes.
        width: of the network's layers.
        progress: whether to show a bar on a terminal.
        seed: for the first weights and the simulations.
    """
    if min(steps, contrasts, width, rollouts - 1, 1 if iterations is None else iterations) < 1 or not seconds > 0:
        raise ValueError("Give at least 1 step, iteration, contrast and unit of width, 2 rollouts and some seconds.")
    model, console = DesignModel(prior, likelihood), Console(stderr=True)
    space = DesignSpace.checked(model, bounds, None)
    model = with_density(model, space.spread, seed)
    with seeded(seed), Progress(console=console, disable=not (progress and console.is_terminal)) as bar:
        task = bar.add_task("Training", total=1)
        budget = _Budget(iterations or seconds, iterations is None, lambda done: bar.update(task, completed=done))
        pilot, designs = model.prior.sample(_PILOT).to(space.points.device), space.spread(_PILOT)
        outcomes, family = model.simulate(pilot, designs)[0], model.outcomes(pilot, designs)
        bound = TrainingBound(model, pilot, family, rollouts, contrasts)
        centre = outcomes.median(0).values
        spread = (outcomes - centre).to(space.points).abs().mean(0)
        reader = HistoryNetwork(space.points, centre.to(spread), spread.where(spread > 0, 1), steps, width)
        ascent = Ascent(reader, bound, declared_support(family).is_discrete if explore is None else explore)
        imitation = None
        if (smooth := with_coordinates(model.prior)) is not None:
            listed = finite_support(family, outcomes, PARTICLES)
            parts = (
                MixtureFilter(model, smooth, steps),
                space.points,
                centre,
                outcomes[:0] if listed is None else listed,
            )
            imitation = Imitation(PosteriorNetwork(*parts, steps, width), bound)
        return NetworkPolicy(_train(ascent, imitation, budget))


@dataclass
class _Budget:
    """Counts the time, or the iterations, of the updates alone, so that slow work between them starves no network."""

    total: float
    timed: bool
    report: Callable[[float], None]
    spent: float = 0.0

    @property
    def done(self) -> float:
        return self.spent / self.total

    def until(self, share: float, iterations: int = 1) -> Iterator[float]:
        """Yield the share that is spent, before each update that counts for some iterations."""
        while self.done < share:
            self.report(self.done)
            started = time.monotonic()
            yield self.done
            self.spent += time.monotonic() - started if self.timed else iterations


def _train(ascent: Ascent, imitation: Imitation | None, budget: _Budget) -> Network:
    """Return the best network. One that reads the history is never clearly worse than the static plan it starts as."""
    reader, bound, kept = ascent.network, ascent.bound, list[Network]()

    def ascend(update: Callable[[float], None], share: float, start: float, end: float) -> None:
        """Go on until a share of the budget is spent, on a schedule that runs from one share to another."""
        for done in budget.until(share):
            if ascent.stuck:
                break
            update(max(done - start, 0) / (end - start))
        kept.append(copy.deepcopy(reader))

    def best_reader() -> Network:  # a noisy ascent can end below where it has been
        while len(kept) > 1:
            kept.pop(-1 if _leads(kept[-2], kept[-1], 0.0, bound) else -2)
        return kept[0]

    for turn in range(_MOST_EXCHANGES):
        started = time.monotonic()
        ascent.exchange(turn)
        cost = time.monotonic() - started if budget.timed else 2 ** (turn + 1)  # the next would cost twice as much
        if turn + 1 >= _FEWEST_EXCHANGES and 2 * cost > _EXCHANGE_SHARE * budget.total:
            break
    ascend(ascent.update_plan, _PLANNED, 0, _PLANNED)
    ascent.leave_plan()
    ascend(ascent.update, _ASCENDED, _IMITATED, 1)
    if imitation is not None:
        for done in budget.until(_IMITATED, imitation.iterations):
            imitation.update(done)
        if ascent.stuck or _leads(imitation.network, best_reader(), _WORTH_A_MODEL, bound):
            for done in budget.until(1, imitation.iterations):
                imitation.update(done)
    for checkpoint in range(1, _CHECKPOINTS + 1) if budget.done < 1 else ():
        ascend(ascent.update, _IMITATED + (1 - _IMITATED) * checkpoint / _CHECKPOINTS, _IMITATED, 1)
    best = best_reader()
    return imitation.network if imitation and _leads(imitation.network, best, _WORTH_A_MODEL, bound) else best


def _leads(first: Network, second: Network, margin: float, bound: TrainingBound) -> bool:
    """Whether one network beats another by a margin. Both play against the same parameters until that is clear."""
    leads = []
    for _ in range(_MOST_BATCHES):
        seed, totals = next_seed(), []
        for network in first, second:
            with seeded(seed):
                totals.append(bound.fitted(network.player, network.steps, bound.rollouts)[1])
        leads.append(totals[0] - totals[1] - margin)
        lead, noise = (every := torch.cat(leads)).mean(), every.std() / math.sqrt(len(every))
        if lead.abs() >= 3 * noise:
            break
    return bool(lead > noise)
