"""A trained learner, adapted to a user's examples and ready to ship."""

from flatshot.prediction.loading import load_predictor
from flatshot.prediction.predictor import Predictor

__all__ = ["Predictor", "load_predictor"]
