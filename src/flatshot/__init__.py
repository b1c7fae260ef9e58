"""Fast, exact few-shot meta-learning on PyTorch."""

from typing import TYPE_CHECKING

from flatshot.core.lazy import on_first_use

if TYPE_CHECKING:
    from flatshot import analysis, backbones, datasets, methods, models, optim
    from flatshot.core.episodes import Episodes
    from flatshot.core.errors import DivergedError, FlatshotError, FlatshotWarning, UnsupportedModuleError
    from flatshot.engine import Engine
    from flatshot.experiments.api import compare, configure, tune
    from flatshot.experiments.config import Config
    from flatshot.experiments.experiment import Experiment
    from flatshot.methods import Method, method
    from flatshot.prediction import Predictor, load_predictor
    from flatshot.training.estimators import FewShotClassifier, FewShotRegressor
    from flatshot.training.evaluation import Evaluation
    from flatshot.training.learner import Learner
    from flatshot.training.loading import load
    from flatshot.training.population import Population
    from flatshot.training.pretraining import pretrain

__version__ = "0.1.0"
__all__ = [
    "Config",
    "DivergedError",
    "Engine",
    "Episodes",
    "Evaluation",
    "Experiment",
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
    "compare",
    "configure",
    "datasets",
    "load",
    "load_predictor",
    "method",
    "methods",
    "models",
    "optim",
    "pretrain",
    "tune",
]

# Names load on first use, so that `flatshot --help` does not wait for PyTorch.
_HOMES = {
    "Config": "experiments.config",
    "DivergedError": "core.errors",
    "Engine": "engine",
    "Episodes": "core.episodes",
    "Evaluation": "training.evaluation",
    "Experiment": "experiments.experiment",
    "FewShotClassifier": "training.estimators",
    "FewShotRegressor": "training.estimators",
    "FlatshotError": "core.errors",
    "FlatshotWarning": "core.errors",
    "Learner": "training.learner",
    "Method": "methods",
    "Population": "training.population",
    "Predictor": "prediction",
    "UnsupportedModuleError": "core.errors",
    "compare": "experiments.api",
    "configure": "experiments.api",
    "load": "training.loading",
    "load_predictor": "prediction",
    "method": "methods",
    "pretrain": "training.pretraining",
    "tune": "experiments.api",
}
__getattr__ = on_first_use(__name__, {name: name for name in __all__} | _HOMES)


def __dir__() -> list[str]:
    return __all__
