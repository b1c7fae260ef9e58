"""Fast, exact few-shot meta-learning on PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flatshot import analysis, backbones, datasets, methods, models, optim
    from flatshot.engine import Engine
    from flatshot.episodes import Episodes
    from flatshot.errors import DivergedError, FlatshotError, FlatshotWarning, UnsupportedModuleError
    from flatshot.evaluation import Evaluation
    from flatshot.learner import Learner
    from flatshot.loading import load, load_predictor
    from flatshot.methods import Method, method
    from flatshot.population import Population
    from flatshot.prediction import Predictor
    from flatshot.prediction.estimators import FewShotClassifier, FewShotRegressor
    from flatshot.pretraining import pretrain

__version__ = "0.1.0"
__all__ = [
    "DivergedError",
    "Engine",
    "Episodes",
    "Evaluation",
    "FewShotClassifier",
    "FewShotRegressor",
    "FlatshotError",
    "FlatshotWarning",
    "Learner",
    "Method",
    "Population",
    "Predictor",
    "UnsupportedModuleError",
    "analysis",
    "backbones",
    "datasets",
    "load",
    "load_predictor",
    "method",
    "methods",
    "models",
    "optim",
    "pretrain",
]

# Names load on first use, so that `flatshot --help` does not wait for PyTorch.
_HOMES = {
    "DivergedError": "errors",
    "Engine": "engine",
    "Episodes": "episodes",
    "Evaluation": "evaluation",
    "FewShotClassifier": "prediction.estimators",
    "FewShotRegressor": "prediction.estimators",
    "FlatshotError": "errors",
    "FlatshotWarning": "errors",
    "Learner": "learner",
    "Method": "methods",
    "Population": "population",
    "Predictor": "prediction",
    "UnsupportedModuleError": "errors",
    "load": "loading",
    "load_predictor": "loading",
    "method": "methods",
    "pretrain": "pretraining",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"flatshot.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"flatshot.{name}")
    raise AttributeError(f"module 'flatshot' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
