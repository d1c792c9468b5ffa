"""Selection of the number of clusters."""

import logging
import time
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

from pyspark.sql import DataFrame
lazy import pandas as pd

from centroidal.cluster.evaluation_sample import LabeledSample
from centroidal.cluster.iteration import InsufficientRowsError
from centroidal.errors import InputError
from centroidal.metrics.model_selection import KSelection, select_k
from centroidal.ml.estimators import ClusterEstimator
from centroidal.ml.models import ClusterModel
from centroidal.report import notebook
from centroidal.settings import DEFAULT_K_CANDIDATES, MAX_K_CANDIDATES, SETTINGS
lazy from centroidal.report.plots import plot_k_selection

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger("centroidal")


@dataclass(frozen=True, repr=False)
class KChoice[M: ClusterModel]:
    """The result of `choose_k`.

    Attributes
    ----------
    k : int
        The selected number of clusters.
    rule : str
        The criterion that selected `k`.
    elbow : int or None
        The k at the elbow of the cost curve, if it has one. It does not affect the selection.
    hasStructure : bool or None
        Whether the rows cluster better than uniform noise. None if there are too few rows to test.
    table : list of dict
        For each candidate: `k`, `cost`, `silhouette`, `silhouette_error`, `calinski_harabasz` and
        `davies_bouldin`.
    notes : list of str
        Warnings about the selection.
    models : dict
        The fitted model of each candidate, by k.
    """

    k: int
    rule: str
    elbow: int | None
    hasStructure: bool | None
    table: list[dict[str, Any]]
    notes: list[str]
    models: dict[int, M]

    @property
    def model(self) -> M:
        """The model of the selected k."""
        return self.models[self.k]

    def asDict(self) -> dict[str, Any]:
        """Return all attributes except the models, with the keys of `choice` in summary.json."""
        return {
            "table": deepcopy(self.table),
            "k": self.k,
            "rule": self.rule,
            "elbow": self.elbow,
            "has_structure": self.hasStructure,
            "notes": list(self.notes),
        }

    def toPandas(self) -> pd.DataFrame:
        """Return `table` as a pandas DataFrame indexed by k."""
        return pd.DataFrame(self.table).set_index("k")

    def plot(self, figure: Figure | None = None) -> Figure:
        """Plot the cost and the scores against k.

        Parameters
        ----------
        figure : matplotlib.figure.Figure, optional
            The figure to draw in. By default a new one.
        """
        return plot_k_selection(self._selection, figure)

    @property
    def _selection(self) -> KSelection:
        return KSelection(self.table, self.k, self.rule, self.elbow, self.hasStructure, self.notes)

    def _repr_html_(self) -> str:
        return notebook.render_k_selection_html(self._selection)

    def __repr__(self) -> str:
        return notebook.format_k_selection_text(self._selection)


def choose_k[M: ClusterModel](
    estimator: ClusterEstimator[M], df: DataFrame, ks: Iterable[int] | None = None
) -> KChoice[M]:
    """Fit a model for each candidate k, reading `df` once, and select one by its silhouette.

    Parameters
    ----------
    estimator : KMeans or KMedoids
        The estimator to fit. Its `k` is ignored, and `initialCenters` must be unset.
    df : DataFrame
        The training rows.
    ks : iterable of int, optional
        Up to 100 candidates. By default 2 to 20, limited to the number of distinct rows.

    Returns
    -------
    KChoice
        The selected k, and the model and scores of every candidate.

    Examples
    --------
    >>> from centroidal import KMeans, choose_k
    >>> df = spark.range(60).selectExpr("id % 3 * 100 + id / 10 AS x")
    >>> choice = choose_k(KMeans(inputCols=["x"]), df, range(2, 6))
    >>> choice.k, choice.model.summary.clusterSizes
    (3, [20, 20, 20])
    """
    if not isinstance(estimator, ClusterEstimator):
        raise InputError(f"choose_k takes a KMeans or KMedoids, got a {type(estimator).__name__}.")
    if estimator.getInitialCenters() is not None:
        raise InputError(
            "initialCenters (--init-centers) fixes k, so it cannot be used when choosing k."
        )
    if ks is None:
        models = _fit_default_candidates(estimator, df)
    else:
        models = estimator._fit_models(df, _validate_candidates(ks))
    start_time = time.perf_counter()
    selection, scores_by_model = select_k([_get_labeled_sample(model) for model in models])
    for model, scores in zip(models, scores_by_model, strict=True):
        model.summary.scores = scores
        model.summary.timings["choose"] = time.perf_counter() - start_time
    models_by_k = {model.summary.k: model for model in models}
    for note in (*models_by_k[selection.k].summary.notes, *selection.notes):
        log.warning(note)
    return KChoice(
        k=selection.k,
        rule=selection.rule,
        elbow=selection.elbow,
        hasStructure=selection.has_structure,
        table=selection.table,
        notes=selection.notes,
        models=models_by_k,
    )


def _fit_default_candidates[M: ClusterModel](
    estimator: ClusterEstimator[M], df: DataFrame
) -> list[M]:
    ks = DEFAULT_K_CANDIDATES
    while True:  # rows that are distinct in the input may still coincide under the distance
        try:
            return estimator._fit_models(df, ks)
        except InsufficientRowsError as error:
            ks = range(ks[0], min(error.distinct_count + 1, ks[-1]))
            if not ks:
                raise InsufficientRowsError(DEFAULT_K_CANDIDATES[0], error.distinct_count) from None


def _validate_candidates(ks: Iterable[int]) -> list[int]:
    """Return the distinct values of `ks` in ascending order."""
    if isinstance(ks, str) or not isinstance(ks, Iterable):
        raise InputError(f"ks must be an iterable of integers, such as range(2, 13), got {ks!r}.")
    candidates = list(islice(ks, MAX_K_CANDIDATES + 1))
    if not 0 < len(candidates) <= MAX_K_CANDIDATES:
        raise InputError(
            f"ks must hold from 1 to {MAX_K_CANDIDATES} values of k."
            " Use a step to cover a wider range."
        )
    return sorted({SETTINGS["k"].validate_value(k) for k in candidates})


def _get_labeled_sample(model: ClusterModel) -> LabeledSample:
    assert model.summary.labeled_sample is not None  # only a loaded model has none
    return model.summary.labeled_sample
