"""The training summary, `model.summary`."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pyspark.sql import DataFrame

from centroidal.cluster.evaluation_sample import LabeledSample
from centroidal.cluster.training import FitResult
from centroidal.data.column_names import quote_identifier
from centroidal.errors import InputError
from centroidal.metrics.internal import compute_internal_scores
from centroidal.report import notebook
from centroidal.serving.batch import BatchPredictor
lazy from centroidal.report.plots import plot_summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from centroidal.ml.models import ClusterModel


@dataclass
class Summary:
    """Statistics of a fit. The sizes and the cost are those of the final centers on all rows.

    With `groupCol` they cover all groups: the lists by cluster are concatenated, `history` is empty
    and the scores are means. `model.forGroup(value).summary` describes one group.

    Attributes
    ----------
    k : int
        Number of clusters. With `groupCol`, the requested number in each group.
    trainingCost : float
        Weighted sum of the rows' distances to their centers, after scaling. The distances are
        squared for k-means under "euclidean" and "mahalanobis".
    numIter : int
        Number of passes over all rows. Work on the sample is not counted.
    converged : bool
        Whether the stopping criterion was met within `maxIter`.
    clusterSizes : list of int
        Row count of each cluster, in the order of `clusterIds`.
    numRows : int
        Number of input rows, including skipped rows.
    skippedRows : int
        Number of invalid rows that were excluded from the fit.
    skippedByColumn : dict
        Number of invalid values in each column.
    history : list of dict
        For each pass: `pass`, `cost` and `shift`, the largest distance that a center moved.
    notes : list of str
        Warnings about the fit.
    timings : dict
        Duration of each phase, in seconds.
    drift : dict or None
        Changes from `initialModel`: `clusters` (each with `id`, `move`, `size`, `previous_size` and
        `size_change`), `new_ids`, `retired_ids`, `kept_warm_start` and `reassigned`, the fraction
        of this fit's rows to which the two models assign different ids.
    clusterWeights : list of float or None
        Total weight of each cluster. None without `weightCol`.
    trainingWeight : float or None
        Total weight of the clustered rows. None for a model saved in format version 1.
    trimmedWeight : float
        Weight, or number, of the rows that `trim` left out of the centers and the cost. They count
        in the sizes and weights of their clusters.
    outlierCounts : list of int or None
        Number of rows in each cluster that `transform` flags as outliers. None without `outlierCol`
        and `contamination`.
    route : dict or None
        How the fit read (`read`) and cached (`cache`) its input. None for a loaded model.
    """

    k: int
    trainingCost: float
    numIter: int
    converged: bool
    clusterSizes: list[int]
    numRows: int
    skippedRows: int
    skippedByColumn: dict[str, int]
    history: list[dict[str, float]]
    notes: list[str]
    timings: dict[str, float]
    drift: dict[str, Any] | None = None
    clusterWeights: list[float] | None = None
    trainingWeight: float | None = None
    trimmedWeight: float = 0.0
    outlierCounts: list[int] | None = None
    route: dict[str, str] | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        self._training_dataset: DataFrame | None = None
        # Internal: the input of the scores and the report. None for a loaded model.
        self.labeled_sample: LabeledSample | None = None
        # Internal: under size limits, replaces `transform` for the training rows.
        self.label_rows: Callable[[DataFrame, BatchPredictor], DataFrame] | None = None
        # Internal: selects the training rows of one group.
        self.select_rows: Callable[[DataFrame], DataFrame] | None = None

    @cached_property
    def scores(self) -> dict[str, Any]:
        """The silhouette, Calinski-Harabasz and Davies-Bouldin scores of the training rows.

        They are computed from a sample on first access, without a Spark job. The keys are
        `silhouette`, `silhouette_exact`, `silhouette_rows`, `silhouette_error`,
        `silhouette_by_cluster`, `calinski_harabasz` and `davies_bouldin`.
        """
        assert self.labeled_sample is not None
        return compute_internal_scores([self.labeled_sample])[0]

    @property
    def featuresCol(self) -> str:
        """The model's `featuresCol`."""
        return self._model.getFeaturesCol()

    @property
    def predictionCol(self) -> str:
        """The model's `predictionCol`."""
        return self._model.getPredictionCol()

    @property
    def predictions(self) -> DataFrame:
        """The transformed training rows, which meet any size limits exactly.

        Raises `InputError` for a loaded model.
        """
        if self._training_dataset is None:
            raise InputError("A loaded model does not hold its training rows. Call transform.")
        rows = self._training_dataset
        if self.select_rows:
            rows = self.select_rows(rows)
        if self.label_rows is None:
            return self._model.transform(rows)
        return self.label_rows(rows, self._model.create_batch_predictor(rows))

    @property
    def cluster(self) -> DataFrame:
        """The prediction column of `predictions`."""
        return self.predictions.select(quote_identifier(self.predictionCol))

    def plot(self, figure: Figure | None = None) -> Figure:
        """Plot the clusters, their sizes and the cost of each pass.

        Parameters
        ----------
        figure : matplotlib.figure.Figure, optional
            The figure to draw in. By default a new one.
        """
        return plot_summary(self._model.fitted_model, self.history, self.labeled_sample, figure)

    @staticmethod
    def from_fit_result(result: FitResult, is_weighted: bool) -> Summary:
        """Internal: return the summary of `result`."""
        cluster_weights = result.cluster_statistics.weights[result.center_order]
        trimmed_weights = result.policy.trimmed_weights if result.policy else None
        outlier_counts = result.policy.outlier_counts if result.policy else None
        if trimmed_weights is not None:
            cluster_weights = cluster_weights + trimmed_weights
        summary = Summary(
            k=len(result.center_order),
            trainingCost=result.cost,
            numIter=len(result.history),
            converged=result.converged,
            clusterSizes=result.fitted_model.sizes.tolist(),
            numRows=result.row_count,
            skippedRows=result.invalid_rows.skipped_row_count,
            skippedByColumn=dict(sorted(result.invalid_rows.counts.items())),
            history=result.history,
            notes=result.warnings,
            timings=result.timings,
            drift=result.drift,
            clusterWeights=cluster_weights.tolist() if is_weighted else None,
            trainingWeight=float(cluster_weights.sum()),
            trimmedWeight=0.0 if trimmed_weights is None else float(trimmed_weights.sum()),
            outlierCounts=None if outlier_counts is None else outlier_counts.tolist(),
        )
        summary.labeled_sample = LabeledSample(
            result.evaluation_sample,
            result.fitted_model,
            result.cluster_statistics,
            result.center_order,
        )
        return summary

    def to_dict(self) -> dict[str, Any]:
        """Internal: return the values to save. The keys are part of the saved format."""
        return {
            "k": self.k,
            "trainingCost": self.trainingCost,
            "numIter": self.numIter,
            "converged": self.converged,
            "clusterSizes": self.clusterSizes,
            "numRows": self.numRows,
            "skippedRows": self.skippedRows,
            "skippedByColumn": self.skippedByColumn,
            "history": self.history,
            "notes": self.notes,
            "timings": self.timings,
            "drift": self.drift,
            "clusterWeights": self.clusterWeights,
            "trainingWeight": self.trainingWeight,
            "trimmedWeight": self.trimmedWeight,
            "outlierCounts": self.outlierCounts,
            "scores": self.scores,
        }

    @staticmethod
    def from_dict(saved: dict[str, Any]) -> Summary:
        """Internal: return the summary that `to_dict` encoded, in any format version."""
        summary = Summary(
            k=saved["k"],
            trainingCost=saved["trainingCost"],
            numIter=saved["numIter"],
            converged=saved["converged"],
            clusterSizes=saved["clusterSizes"],
            numRows=saved["numRows"],
            skippedRows=saved["skippedRows"],
            skippedByColumn=saved["skippedByColumn"],
            history=saved["history"],
            notes=saved["notes"],
            timings=saved["timings"],
            drift=saved["drift"],
            clusterWeights=saved.get("clusterWeights"),  # these two are absent in format version 1
            trainingWeight=saved.get("trainingWeight"),
            trimmedWeight=saved.get("trimmedWeight", 0.0),  # these two are new in format version 3
            outlierCounts=saved.get("outlierCounts"),
        )
        summary.scores = saved["scores"]
        return summary

    def attach_model(self, model: ClusterModel, training_dataset: DataFrame | None) -> None:
        """Internal: set the model and the training rows that this summary describes."""
        self._model = model
        self._training_dataset = training_dataset

    def copy_for_model(self, model: ClusterModel) -> Summary:
        """Internal: return a copy that describes `model`, which must have the same centers."""
        summary = replace(self, notes=list(self.notes), timings=dict(self.timings))
        summary.label_rows = self.label_rows
        summary.select_rows = self.select_rows
        if "scores" in vars(self):
            summary.scores = self.scores
        if self.labeled_sample is not None:
            summary.labeled_sample = replace(self.labeled_sample, fitted_model=model.fitted_model)
        summary.attach_model(model, self._training_dataset)
        return summary

    def __getstate__(self) -> dict[str, Any]:
        """Omit the DataFrame and the sample, so that a UDF can capture the model."""
        return self.__dict__ | {
            "scores": self.scores,
            "_training_dataset": None,
            "labeled_sample": None,
            "label_rows": None,
        }

    def _repr_html_(self) -> str:
        return notebook.render_summary_html(self._model.fitted_model, self.to_dict())
