"""What the results say: the decision to recommend, its figures, and checks of the model."""

from phidro.decision.recommendation import Forecast, Leader, Recommendation, Sweep
