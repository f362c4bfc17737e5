"""The interface of a sampler of one model over candidates x contexts."""

from typing import Protocol

from torch import Tensor


class Source(Protocol):
    """Turns standard normal numbers into joint samples of a fixed model in fixed contexts.

    A row's sample depends only on the rows, and the normals, up to its own. So a baseline keeps its samples when
    candidates are appended, which ``qLogNoisyExpectedHypervolumeImprovement`` relies on.
    """

    n_common: int  # normals that a sample needs whatever the rows
    n_per_row: int

    def entries(self, n_rows: int) -> int:
        """Return the working memory that one batch of so many rows takes, however few the samples."""

    def draw(self, shared: Tensor, own: Tensor, common: Tensor, by_row: Tensor) -> tuple[Tensor, Tensor]:
        """Return compact samples of the shared rows, ``(S, 1, E, P, ...)``, and the others, ``(S, B, E, q, ...)``.

        shared: ``(P, d_x)``; own: ``(B, q, d_x)``; common: ``(S, n_common)``; by_row: ``(S, P + q, n_per_row)``.
        """

    def outcomes(self, drawn: Tensor) -> Tensor:
        """Expand some of those samples to the outcomes in every context, ``(s, B, E, q, n, m)``."""
