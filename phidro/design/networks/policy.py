"""A trained network as a policy, and its file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self
from zipfile import BadZipFile

import numpy as np
import torch
from torch import Tensor

from phidro.design.model.emulator import Emulator
from phidro.design.model.likelihood import DesignModel, Likelihood
from phidro.design.model.prior import Prior
from phidro.design.model.simulator import Simulator
from phidro.design.networks.history_network import HistoryNetwork
from phidro.design.networks.mixture_filter import MixtureFilter, with_coordinates
from phidro.design.networks.network import Network
from phidro.design.networks.posterior_network import PosteriorNetwork
from phidro.design.sequential.rollouts import BatchPolicy, Observation, Policy, Trail
from phidro.seeding import seeded

_FORMAT = 2


class NetworkPolicy(BatchPolicy):
    """What `train_policy` returns. The same history always gives the same design."""

    most_rollouts = 256

    def __init__(self, network: Network) -> None:
        self.network, self._trail = network, Trail(network.begin(1))
        self._example = Observation(network.bounds[0], network.centre)

    @property
    def needs_model(self) -> bool:
        """Whether the network follows a posterior, so that `load` needs the prior and the likelihood."""
        return isinstance(self.network, PosteriorNetwork)

    def __call__(self, history: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
        with torch.inference_mode():  # which is an eighth faster than no_grad
            summary = self._trail.follow(history[: self.network.steps], self._example.like, self.network.observe)
            designs = self.network.decide(summary, len(history))
        return designs[0].clone()

    def start(self, rollouts: int) -> Policy:
        return self.network.player(rollouts)

    @torch.no_grad()
    def save(self, path: Path | str) -> None:
        """Write the policy as a NumPy archive of plain arrays, which runs no code when it is loaded."""
        network, tensors = self.network, self.network.state_dict()
        if isinstance(network, PosteriorNetwork):
            tensors["fingerprint"] = network.fingerprint()
        arrays = {name: tensor.cpu().numpy() for name, tensor in tensors.items()}
        with open(path, "wb") as file:
            np.savez(file, format=_FORMAT, steps=network.steps, width=network.width, **arrays)

    @classmethod
    def load(
        cls,
        path: Path | str,
        device: torch.device | str = "cpu",
        *,
        prior: Prior | None = None,
        likelihood: Likelihood | None = None,
    ) -> Self:
        """Read what `save` wrote. A policy that `needs_model` takes the prior and likelihood of its training."""
        model = None if prior is None or likelihood is None else DesignModel(prior, likelihood)
        try:
            with np.load(path, allow_pickle=False) as archive:
                saved = {name: torch.as_tensor(array, device=device) for name, array in archive.items()}
            with seeded(0), torch.no_grad():
                return cls(_restored(saved, model))
        except (ValueError, KeyError, TypeError, RuntimeError, EOFError, BadZipFile) as error:
            raise ValueError(f"{path} is not a saved policy that can be read: {error}") from None


def _restored(saved: dict[str, Tensor], model: DesignModel | None) -> Network:
    version, steps, width = (int(saved.pop(name)) for name in ("format", "steps", "width"))
    if version > _FORMAT:
        raise ValueError(f"it has format {version}, which needs a later phidro")
    bounds, centre = saved["bounds"], saved["centre"]
    if (fingerprint := saved.pop("fingerprint", None)) is None:
        reader = HistoryNetwork(bounds, centre, saved["spread"], steps, width)
        reader.load_state_dict(saved | {"plan": reader.plan} if version == 1 else saved)  # which had a plan of zeros
        return reader
    if model is None:
        raise ValueError("it follows a posterior, so give load the prior= and likelihood= that it was trained with")
    other = ValueError("it was trained with another prior or likelihood")
    if (prior := with_coordinates(model.prior)) is None:
        raise other
    if isinstance(model.likelihood, Simulator):  # the file has the density that was learnt from it
        model = model.with_likelihood(Emulator(prior.size, bounds.shape[1], centre.shape).requires_grad_(False))
    network = PosteriorNetwork(MixtureFilter(model, prior, steps), bounds, centre, saved["listed"], steps, width)
    if network.filter.starts.shape != saved["filter.starts"].shape:
        raise other
    network.load_state_dict(saved)
    if not network.fingerprint().allclose(fingerprint, rtol=1e-3, atol=1e-3):
        raise other
    return network
