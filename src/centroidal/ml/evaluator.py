"""`ClusterEvaluator`, for `CrossValidator` and `TrainValidationSplit`."""

from typing import Any, Self

from pyspark.ml.evaluation import Evaluator
from pyspark.ml.param import Param, Params
from pyspark.ml.util import DefaultParamsReadable, DefaultParamsWritable
from pyspark.sql import DataFrame

from centroidal.errors import InputError
from centroidal.kernels.distances import get_distance
from centroidal.ml.evaluation import evaluate
from centroidal.ml.models import find_source_model

_LABEL_METRICS = ("adjusted_rand", "normalized_mutual_info")
_LOWER_IS_BETTER = ("davies_bouldin", "cost")
_METRICS = ("silhouette", "calinski_harabasz", *_LOWER_IS_BETTER, *_LABEL_METRICS)


class ClusterEvaluator(Evaluator, DefaultParamsReadable[Any], DefaultParamsWritable):
    """A `pyspark.ml` evaluator that returns one score of `evaluate`.

    `evaluate(predictions)` takes the DataFrame that a model's `transform` returned, or that of a
    `PipelineModel` whose last stage is the model. It scores the rows with that model's features,
    scaling, distance and weights, and leaves out invalid rows. An undefined score, such as the
    silhouette of one cluster, is the worst value: negative or positive infinity.

    Parameters
    ----------
    metricName : str, default "silhouette"
        "silhouette", "calinski_harabasz", "davies_bouldin" or "cost"; with `labelCol`, also
        "adjusted_rand" or "normalized_mutual_info".
    labelCol : str, optional
        Column of ground-truth labels.

    Examples
    --------
    >>> from centroidal import ClusterEvaluator, KMeans
    >>> df = spark.createDataFrame([(0,), (1,), (None,), (9,), (10,)], ["x"])
    >>> predictions = KMeans(k=2, inputCols=["x"]).fit(df).transform(df)
    >>> ClusterEvaluator(metricName="cost").evaluate(predictions)
    1.0
    """

    metricName: Param[str] = Param(Params._dummy(), "metricName", f"One of {', '.join(_METRICS)}.")
    labelCol: Param[str | None] = Param(Params._dummy(), "labelCol", "The ground-truth labels.")

    def __init__(self, *, metricName: str | None = None, labelCol: str | None = None) -> None:
        super().__init__()
        self._setDefault(metricName="silhouette", labelCol=None)
        self.setMetricName(metricName).setLabelCol(labelCol)

    def getMetricName(self) -> str:
        """Return the value of `metricName`."""
        return self.getOrDefault(self.metricName)

    def setMetricName(self, value: str | None) -> Self:
        """Set `metricName`. None restores the default."""
        return self._set_or_clear(self.metricName, value)

    def getLabelCol(self) -> str | None:
        """Return the value of `labelCol`."""
        return self.getOrDefault(self.labelCol)

    def setLabelCol(self, value: str | None) -> Self:
        """Set `labelCol`. None restores the default."""
        return self._set_or_clear(self.labelCol, value)

    def isLargerBetter(self) -> bool:
        """Return False for "davies_bouldin" and "cost", and True for the other scores."""
        return self.getMetricName() not in _LOWER_IS_BETTER

    def _evaluate(self, dataset: DataFrame) -> float:
        metric = self.getMetricName()
        if metric not in _METRICS:
            raise InputError(f"metricName must be one of {', '.join(_METRICS)}, got {metric!r}.")
        if metric in _LABEL_METRICS and not self.getLabelCol():
            raise InputError(f"metricName {metric!r} requires labelCol.")
        model, rows = find_source_model(dataset)
        if metric == "cost":
            return model.computeCost(rows)
        has_means = get_distance(model.getDistanceMeasure()).center_type == "mean"
        if metric in ("calinski_harabasz", "davies_bouldin") and not has_means:
            raise InputError(
                f"metricName {metric!r} is not defined for distanceMeasure"
                f" {model.getDistanceMeasure()!r}. Use silhouette."
            )
        score = evaluate(model, rows, self.getLabelCol() if metric in _LABEL_METRICS else None)[
            metric
        ]
        if score is None:  # CrossValidator would select a NaN
            return float("-inf" if self.isLargerBetter() else "inf")
        return float(score)

    def _set_or_clear(self, param: Param[Any], value: str | None) -> Self:
        if value is None:
            self.clear(param)
            return self
        return self._set(**{param.name: value})
