"""The method of curiosity.yaml that is not built in."""

import math

from botorch.models import SingleTaskGP

import phidro


def _fading_bound(model: SingleTaskGP, ball: phidro.AmbiguitySet) -> phidro.RobustAverageConfidenceBound:
    """n experiments then pay of the order of sqrt(n) for their curiosity, in all."""
    return phidro.RobustAverageConfidenceBound(model, ball, curiosity=0.3 / math.sqrt(len(model.train_targets)))


curious = phidro.Method(acquisition=_fading_bound)
