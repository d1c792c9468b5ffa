"""k-means and CLARA-style k-medoids on Apache Spark."""

from importlib import import_module
from typing import TYPE_CHECKING

from centroidal.errors import InputError

if TYPE_CHECKING:
    from centroidal.ml.estimators import KMeans, KMedoids
    from centroidal.ml.evaluation import evaluate
    from centroidal.ml.evaluator import ClusterEvaluator
    from centroidal.ml.models import KMeansModel, KMedoidsModel
    from centroidal.ml.tuning import choose_k
    from centroidal.serving.predictor import load_predictor

__version__ = "0.2.0"
__all__ = [
    "ClusterEvaluator",
    "InputError",
    "KMeans",
    "KMeansModel",
    "KMedoids",
    "KMedoidsModel",
    "choose_k",
    "evaluate",
    "load_predictor",
]

# Imported on first use, so that executors load the kernels without pyspark.ml.
_LAZY_MODULES = {
    "KMeans": "centroidal.ml.estimators",
    "KMedoids": "centroidal.ml.estimators",
    "KMeansModel": "centroidal.ml.models",
    "KMedoidsModel": "centroidal.ml.models",
    "choose_k": "centroidal.ml.tuning",
    "evaluate": "centroidal.ml.evaluation",
    "ClusterEvaluator": "centroidal.ml.evaluator",
    "load_predictor": "centroidal.serving.predictor",
}

if not TYPE_CHECKING:  # a type checker would accept any name on a module with __getattr__

    def __getattr__(name):
        if name not in _LAZY_MODULES:
            raise AttributeError(f"module 'centroidal' has no attribute {name!r}")
        return getattr(import_module(_LAZY_MODULES[name]), name)

    def __dir__():
        return sorted({*globals(), *__all__})
