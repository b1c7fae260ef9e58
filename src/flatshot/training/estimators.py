"""A trained run as a scikit-learn estimator: `fit` adapts it to the examples."""

from os import PathLike
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from flatshot.core.errors import FlatshotError
from flatshot.training.learner import Learner
from flatshot.training.loading import load


class _FewShot(BaseEstimator):  # type: ignore[misc]
    def __init__(self, run: Learner | str | PathLike[str] | None = None) -> None:
        """`run` is a run's folder or a learner, which is never changed."""
        self.run = run

    def _start(self, x: Any, y: Any) -> tuple[Learner, Any, NDArray[Any]]:
        if self.run is None:
            raise FlatshotError("the estimator adapts a trained run; give its folder or a learner as run")
        learner = self.run if isinstance(self.run, Learner) else load(self.run)
        # Files, texts, tables and images are the predictor's to check. Only plain vectors are scikit-learn's.
        self._reads_vectors = learner.origin is None or learner.origin.spec.kind == "vector"
        x, y = validate_data(self, x, y, skip_check_array=not self._reads_vectors)
        return learner, self._as_floats(x), column_or_1d(y, warn=True)

    def _checked(self, x: Any) -> Any:
        check_is_fitted(self, "predictor_")
        return self._as_floats(validate_data(self, x, reset=False)) if self._reads_vectors else x

    def _as_floats(self, x: Any) -> Any:
        return x.astype(np.float64) if self._reads_vectors else x


class FewShotClassifier(ClassifierMixin, _FewShot):  # type: ignore[misc]
    """A scikit-learn classifier whose `fit` adapts a trained run to a few examples."""

    def fit(self, X: Any, y: Any) -> Self:
        learner, x, y = self._start(X, y)
        check_classification_targets(y)
        self.predictor_ = learner.adapt(x, y)
        if self.predictor_.classes is None:
            raise FlatshotError("this run predicts values; use FewShotRegressor")
        self.classes_ = np.array(self.predictor_.classes, object if y.dtype.kind == "O" else None)
        return self

    def predict_proba(self, X: Any) -> NDArray[Any]:
        x = self._checked(X)
        return self.predictor_.predict_proba(x)

    def predict(self, X: Any) -> NDArray[Any]:
        chances = self.predict_proba(X)
        labels, blank = np.asarray(self.classes_[chances.argmax(1)]), np.isnan(chances[:, 0])
        return np.where(blank, np.array(None), labels) if blank.any() else labels


class FewShotRegressor(RegressorMixin, _FewShot):  # type: ignore[misc]
    """A scikit-learn regressor whose `fit` adapts a trained run to a few examples."""

    def fit(self, X: Any, y: Any) -> Self:
        learner, x, y = self._start(X, y)
        self.predictor_ = learner.adapt(x, y.astype(np.float64))
        if self.predictor_.classes is not None:
            raise FlatshotError("this run predicts classes; use FewShotClassifier")
        return self

    def predict(self, X: Any) -> NDArray[Any]:
        x = self._checked(X)
        return self.predictor_.predict(x)
