"""Ambiguity sets: the distributions of the context that an adversary may choose from."""

from phidro.ambiguity.base import AmbiguitySet, Response
from phidro.ambiguity.phi_ball import PhiBall

__all__ = ["AmbiguitySet", "PhiBall", "Response"]
