"""The estimators KMeans and KMedoids."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from pyspark.ml import Estimator
from pyspark.sql import DataFrame

from centroidal.cluster.groups.model import GroupedModel, Model
from centroidal.cluster.groups.training import GroupedFitResult, fit_groups
from centroidal.cluster.limits import check_center_count, validate_settings
from centroidal.cluster.model import FittedModel
from centroidal.cluster.preparation import TrainingRequest
from centroidal.cluster.training import FitResult, fit_models
from centroidal.data.column_names import find_matching_columns
from centroidal.errors import InputError
from centroidal.ml.grouped_summary import GroupedSummary
from centroidal.ml.initial_centers import encode_centers, parse_centers
from centroidal.ml.mllib import convert_if_mllib_model
from centroidal.ml.models import ClusterModel, KMeansModel, KMedoidsModel
from centroidal.ml.params import InitialCenters, InitialModel, get_feature_columns, get_settings
from centroidal.ml.persistence import PersistableStage
from centroidal.ml.summary import Summary
from centroidal.ml.warm_start import get_inherited_params, inherit_settings, resolve_initial_model
from centroidal.serialization.stages import SerializedStage
from centroidal.serving.batch import validate_output_columns
from centroidal.settings import Settings
from centroidal.spark import columns
from centroidal.spark.execution import plan_execution
from centroidal.spark.groups import MAX_LOCAL_ROWS, create_shuffler
lazy from centroidal.ml.training_predictions import add_training_columns

log = logging.getLogger("centroidal")


class ClusterEstimator[M: ClusterModel](Estimator[M], PersistableStage):
    """The base class of `KMeans` and `KMedoids`."""

    _model_class: type[M]

    def __init__(
        self,
        *,
        k: int | None = None,
        featuresCol: str | None = None,
        inputCols: list[str] | None = None,
        categoricalCols: list[str] | None = None,
        weightCol: str | None = None,
        idCol: str | None = None,
        predictionCol: str | None = None,
        distanceCol: str | None = None,
        distanceMeasure: str | None = None,
        scaling: str | None = None,
        missing: str | None = None,
        maxSkipped: float | None = None,
        nullValues: list[str] | None = None,
        initMode: str | None = None,
        initialCenters: InitialCenters | None = None,
        initialModel: InitialModel | None = None,
        restarts: int | None = None,
        maxIter: int | None = None,
        tol: float | None = None,
        shiftThreshold: float | None = None,
        sampleSize: int | None = None,
        numSamples: int | None = None,
        seed: int | None = None,
        sizeMin: float | None = None,
        sizeMax: float | None = None,
        balanced: bool | None = None,
        fixedCenters: InitialCenters | None = None,
        trim: float | None = None,
        outlierCol: str | None = None,
        contamination: float | None = None,
        groupCol: str | None = None,
        neighborsCol: str | None = None,
        numNeighbors: int | None = None,
        initSteps: int | None = None,
        solver: str | None = None,
        maxBlockSizeInMB: float | None = None,
        intermediateStorageLevel: str | None = None,
    ) -> None:
        """Set the given Params. None leaves a Param unset, at its default."""
        super().__init__()
        self._update_params(locals())

    def _fit(self, dataset: DataFrame) -> M:
        model = self._fit_models(dataset)[0]
        for note in model.summary.notes:
            log.warning(note)
        return model

    def _fit_models(self, dataset: DataFrame, ks: Sequence[int] | None = None) -> list[M]:
        """Fit one model for each of the ascending `ks`, reading `dataset` once."""
        previous_model = resolve_initial_model(self, dataset.sparkSession)
        settings = self._resolve_settings(previous_model, dataset)
        if ks:
            settings = replace(settings, k=ks[-1])
        previous_fit = previous_model.prediction_model if previous_model else None
        _check_grouping(settings, previous_fit, is_sweep=bool(ks))
        algorithm = self._model_class.algorithm
        distance = validate_settings(algorithm, settings)
        features = columns.assign_categories(
            columns.resolve_feature_columns(dataset, get_feature_columns(settings)),
            settings.categorical_cols or (),
            previous_fit.feature_schema.columns if previous_fit else (),
            distance.compares_categories,
        )
        check_center_count(settings.k, len(features))
        validate_output_columns(dataset.columns, settings)
        weight_column = None
        if settings.weight_col:
            weight_column = columns.resolve_weight_column(dataset, settings.weight_col)
        id_col = columns.resolve_id_column(dataset, settings.id_col) if settings.id_col else None
        request = TrainingRequest(
            algorithm, settings, distance, tuple(ks or [settings.k]), features, weight_column
        )
        needs_row_order = settings.init_mode == "first"
        selection = columns.ColumnSelection(features, weight_column, id_col, needs_row_order)
        results: Sequence[FitResult | GroupedFitResult]
        if settings.group_col:
            assert not isinstance(previous_fit, FittedModel)
            result, route = _fit_grouped_model(dataset, selection, request, previous_fit)
            results = [result]
        else:
            assert not isinstance(previous_fit, GroupedModel)
            plan = plan_execution(dataset, selection, settings.sample_size)
            with plan.open_batches() as batches:
                results = fit_models(batches, request, previous_fit)
                route = plan.describe()
        return [self._create_model(settings, result, dataset, route) for result in results]

    def _resolve_settings(
        self, previous_model: ClusterModel | None, dataset: DataFrame
    ) -> Settings:
        """Return the settings, with unset ones taken from `initialCenters` or `initialModel`."""
        settings = get_settings(self)
        if settings.fixed_centers is not None:
            fixed_centers = parse_centers(settings.fixed_centers, "fixedCenters", allows_empty=True)
            settings = replace(settings, fixed_centers=fixed_centers or None)
            if not self.isSet("k"):
                settings = replace(settings, k=max(settings.k, settings.fixed_count))
        if settings.initial_centers is not None:
            centers = parse_centers(settings.initial_centers, "initialCenters")
            k = len(centers) + settings.fixed_count
            if self.isSet("k") and k != settings.k:
                fixed_rows = f", and fixedCenters (--fixed-centers) has {settings.fixed_count}"
                raise InputError(
                    f"k is {settings.k}, but initialCenters (--init-centers) has"
                    f" {len(centers)} rows{fixed_rows if settings.fixed_count else ''}."
                )
            settings = replace(settings, initial_centers=centers, k=k)
        if previous_model:
            algorithm = self._model_class.algorithm
            return inherit_settings(settings, self, previous_model, algorithm, dataset)
        has_default_features = settings.input_cols is None and not self.isSet("featuresCol")
        if has_default_features and not find_matching_columns(
            settings.features_col, dataset.columns
        ):
            raise InputError(
                "Name the features with inputCols, or a Vector or array column with"
                f" featuresCol. There is no column 'features' among {dataset.columns[:50]}."
            )
        return settings

    def _create_model(
        self,
        settings: Settings,
        result: FitResult | GroupedFitResult,
        dataset: DataFrame,
        route: dict[str, str],
    ) -> M:
        """Return a model whose Params are this estimator's, with the resolved values."""
        k = len(result.center_order) if isinstance(result, FitResult) else settings.k
        model = self._copyValues(self._model_class()._resetUid(self.uid))
        model.setParams(k=k, initialCenters=None, initialModel=None)
        column_names = [column.name for column in result.fitted_model.feature_schema.columns]
        if settings.input_cols:
            model.setInputCols(column_names)
        else:
            model.setFeaturesCol(column_names[0])
        model.setParams(**get_inherited_params(self, settings)).setScaling(result.scaling)
        fixed_centers = settings.fixed_centers
        model.setFixedCenters(fixed_centers and encode_centers(fixed_centers, "fixedCenters"))
        model.prediction_model = result.fitted_model
        is_weighted = bool(settings.weight_col)
        if isinstance(result, FitResult):
            model.summary = Summary.from_fit_result(result, is_weighted)
            _attach_training_labels(model.summary, [result], settings)
        else:
            model.setGroupCol(result.fitted_model.group_column.name)
            model.summary = GroupedSummary.from_grouped_result(result, k, is_weighted)
            _attach_training_labels(model.summary, result.results, settings)
            for summary, item in zip(model.summary.group_summaries, result.results, strict=True):
                _attach_training_labels(summary, [item], settings)
        model.summary.route = dict(route)
        model.summary.attach_model(model, dataset)
        return model

    def _serialize(self) -> SerializedStage:
        params = self._get_explicit_params()
        for name in ("initialCenters", "fixedCenters"):
            if (centers := self.getOrDefault(name)) is not None:
                params[name] = encode_centers(centers, name)
        initial_model = convert_if_mllib_model(self)
        if isinstance(initial_model, ClusterModel):
            del params["initialModel"]
            nested = initial_model._serialize()
            metadata = self._build_metadata(params) | {"initialModel": nested.metadata}
            return SerializedStage(metadata, nested.table)
        if initial_model:
            params["initialModel"] = os.fspath(initial_model)
        return SerializedStage(self._build_metadata(params))

    def _restore_state(self, serialized: SerializedStage) -> None:
        if "initialModel" in serialized.metadata:
            nested = SerializedStage(serialized.metadata["initialModel"], serialized.table)
            self.setInitialModel(ClusterModel._deserialize(nested, "initialModel"))


def _check_grouping(settings: Settings, previous_model: Model | None, is_sweep: bool) -> None:
    if settings.group_col and is_sweep:
        raise InputError(
            "groupCol (--group-by) cannot be combined with choose_k (--k auto or a range). Choose k"
            " on the rows of one group, and set k (--k) to it."
        )
    is_grouped = isinstance(previous_model, GroupedModel)
    if previous_model and is_grouped != bool(settings.group_col):
        raise InputError(
            "initialModel (--warm-start) was fitted with groupCol (--group-by), and this fit has"
            " none. Set groupCol, or start from initialModel.forGroup(value)."
            if is_grouped
            else "initialModel (--warm-start) was fitted without groupCol (--group-by). To start"
            " every group from its centers, pass them as initialCenters (--init-centers)."
        )


def _fit_grouped_model(
    dataset: DataFrame,
    selection: columns.ColumnSelection,
    request: TrainingRequest,
    previous_model: GroupedModel | None,
) -> tuple[GroupedFitResult, dict[str, str]]:
    """Return the result and the execution route."""
    group_column = columns.resolve_group_column(dataset, str(request.settings.group_col))
    selection = selection._replace(group=group_column.to_feature_column())
    max_local_rows = min(request.settings.sample_size or MAX_LOCAL_ROWS, MAX_LOCAL_ROWS)
    plan = plan_execution(dataset, selection, max_local_rows)
    with plan.open_batches() as batches:
        result = fit_groups(
            batches, create_shuffler(batches), request, group_column, previous_model
        )
        return result, plan.describe()


def _attach_training_labels(
    summary: Summary, results: Sequence[FitResult], settings: Settings
) -> None:
    """Make `summary.predictions` meet the size limits. `results` has an item for each group."""
    labels = [result.policy.training_labels if result.policy else None for result in results]
    if any(labels):
        summary.label_rows = partial(add_training_columns, labels, settings)


class KMeans(ClusterEstimator[KMeansModel]):
    """k-means clustering, as a `pyspark.ml` estimator.

    Initializes the centers on a sample, then runs Lloyd's algorithm on all rows. `fit` returns a
    `KMeansModel` with exactly k non-empty clusters, or raises `InputError` for invalid Params or
    data. All parameters are keyword-only, and None selects the default.

    Parameters
    ----------
    k : int, default 2
        Number of clusters. If unset, `initialCenters` or `initialModel` determines it.
    featuresCol : str, default "features"
        Feature column: a dense or sparse Vector, or an array of numbers.
    inputCols : list of str, optional
        Scalar feature columns, in place of `featuresCol`: numbers, booleans, dates, timestamps or
        strings. `p.x` names a struct field.
    categoricalCols : list of str, optional
        Feature columns to treat as categorical regardless of their type, such as postal codes.
    weightCol : str, optional
        Column of row weights, used in scaling, initialization, fitting and the cost. A negative or
        missing weight is an error.
    idCol : str, optional
        Column that identifies the example rows and outliers in a report.
    predictionCol : str, default "prediction"
        Output column of cluster ids.
    distanceCol : str, optional
        Output column of each row's distance to its center, after scaling and not squared.
    distanceMeasure : str, default "euclidean"
        One of "euclidean", "cosine", "pearson", "mahalanobis", "haversine", "clark", "tanimoto" and
        "jaccard".
    scaling : str, default "auto"
        Scaling of numeric columns, stored in the model: "none", "standard", "minmax", "robust" or
        "log". "auto" selects "standard" if the units of the columns would dominate the clustering,
        and "none" otherwise.
    missing : str, default "skip"
        Handling of a row with a missing or unparsable value. "skip" excludes it from the fit and
        predicts null, "impute" substitutes the mean or the most frequent category, and "error"
        raises an exception.
    maxSkipped : float, default 0.5
        Maximum fraction of rows that a fit may skip.
    nullValues : list of str, optional
        Additional values to treat as missing, such as `["-999"]`.
    initMode : str, default "auto"
        "auto" and "k-means||" run a local search on the sample. "k-means++" and "random" draw
        centers from the sample, "range" draws them uniformly from the bounding box, and "first"
        takes the first k distinct rows; these four run plain Lloyd iterations.
    initialCenters : list of rows, array or pandas.DataFrame, optional
        Initial centers in the input's units, shape (k, numFeatures). Cluster ids follow their
        order.
    initialModel : model, path or MLlib KMeansModel, optional
        Model to warm-start from. Matching clusters keep their ids. `k`, the feature columns and the
        preprocessing Params are inherited unless they are set.
    restarts : int, default 1
        Number of independent initializations. The result has the lowest cost on all rows.
    maxIter : int, default 100
        Maximum number of passes over all rows that update the centers.
    tol : float, default 0.0001
        Stop when the centers' mean squared shift is at most `tol` times the rows' mean squared
        distance to their centers. At 0, stop when no row changes cluster.
    shiftThreshold : float, optional
        Replaces `tol`: stop when no center moves farther than this distance, after scaling.
    sampleSize : int, optional
        Number of rows collected on the driver for initialization. By default max(100,000, 256 k),
        within 128 MiB.
    numSamples : int, default 5
        Used only by `KMedoids`.
    seed : int, default 0
        Random seed. The same rows, Params and seed give the same model for any partitioning.
    sizeMin : float, optional
        Minimum row count of each cluster, or its minimum weight with `weightCol`.
        `summary.predictions` meets the size limits exactly, and `transform` adds each cluster's
        offset to its cost.
    sizeMax : float, optional
        Maximum row count of each cluster, or its maximum weight with `weightCol`.
    balanced : bool, default False
        Make the row counts differ by at most one, or the weights by at most the largest row weight.
    fixedCenters : list of rows, array or pandas.DataFrame, optional
        Centers in the input's units that count toward k and never move. They get the first ids, in
        their order, and may have no rows. `initialCenters` then lists only the other centers.
    trim : float, default 0.0
        Fraction of the rows (by weight), farthest from their centers, to leave out of seeding,
        scaling, the centers and the cost. They still get a cluster.
    outlierCol : str, optional
        Boolean output column: whether the row's distance exceeds the model's `outlierThreshold`.
    contamination : float, optional
        Fraction of the training rows (by weight) beyond `outlierThreshold`. By default `trim`, or
        else 0.01.
    groupCol : str, optional
        Column whose every value, including null, gets its own scaling and k clusters, or one
        cluster for each distinct row if it has fewer. At most 20,000 groups.
    neighborsCol : str, optional
        Output column of the nearest centers: an array of (cluster, distance), nearest first.
    numNeighbors : int, default 2
        Number of centers in `neighborsCol`. A model with fewer clusters lists all of them.
    initSteps : int, default 2
        Accepted for MLlib compatibility; has no effect.
    solver : str, default "auto"
        Accepted for MLlib compatibility; has no effect.
    maxBlockSizeInMB : float, default 0.0
        Accepted for MLlib compatibility; has no effect.
    intermediateStorageLevel : str, default "MEMORY_AND_DISK"
        Accepted for MLlib compatibility; has no effect.

    Examples
    --------
    >>> from centroidal import KMeans
    >>> df = spark.createDataFrame([(0, 0), (0, 2), (0, 4), (9, 8), (9, 10)], ["x", "y"])
    >>> model = KMeans(k=2, inputCols=["x", "y"]).fit(df)
    >>> [center.tolist() for center in model.clusterCenters()]
    [[0.0, 2.0], [9.0, 9.0]]
    >>> [row.prediction for row in model.transform(df).collect()]
    [0, 0, 0, 1, 1]
    """

    _model_class = KMeansModel


class KMedoids(ClusterEstimator[KMedoidsModel]):
    """k-medoids clustering, as a `pyspark.ml` estimator. Each center is an input row.

    Runs FasterPAM on several samples, as in CLARA, then refines the best medoids on all rows. `fit`
    returns a `KMedoidsModel` with exactly k non-empty clusters, or raises `InputError` for invalid
    Params or data. All parameters are keyword-only, and None selects the default.

    Parameters
    ----------
    k : int, default 2
        Number of clusters. If unset, `initialCenters` or `initialModel` determines it.
    featuresCol : str, default "features"
        Feature column: a dense or sparse Vector, or an array of numbers.
    inputCols : list of str, optional
        Scalar feature columns, in place of `featuresCol`: numbers, booleans, dates, timestamps or
        strings. `p.x` names a struct field.
    categoricalCols : list of str, optional
        Feature columns to treat as categorical regardless of their type, such as postal codes.
    weightCol : str, optional
        Column of row weights, used in scaling, initialization, fitting and the cost. A negative or
        missing weight is an error.
    idCol : str, optional
        Column that identifies rows. `KMedoidsModel.medoidIds` holds its values.
    predictionCol : str, default "prediction"
        Output column of cluster ids.
    distanceCol : str, optional
        Output column of each row's distance to its center, after scaling and not squared.
    distanceMeasure : str, default "euclidean"
        One of "euclidean", "cosine", "pearson", "mahalanobis", "haversine", "clark", "tanimoto",
        "jaccard", "manhattan", "hamming" and "gower".
    scaling : str, default "auto"
        Scaling of numeric columns, stored in the model: "none", "standard", "minmax", "robust" or
        "log". "auto" selects "standard" if the units of the columns would dominate the clustering,
        and "none" otherwise.
    missing : str, default "skip"
        Handling of a row with a missing or unparsable value. "skip" excludes it from the fit and
        predicts null, "impute" substitutes the mean or the most frequent category, and "error"
        raises an exception.
    maxSkipped : float, default 0.5
        Maximum fraction of rows that a fit may skip.
    nullValues : list of str, optional
        Additional values to treat as missing, such as `["-999"]`.
    initMode : str, default "auto"
        "auto" and "k-means||" run CLARA. "k-means++" and "random" draw centers from the sample,
        "range" draws them uniformly from the bounding box, and "first" takes the first k distinct
        rows.
    initialCenters : list of rows, array or pandas.DataFrame, optional
        Initial centers in the input's units, shape (k, numFeatures). Cluster ids follow their
        order.
    initialModel : model, path or MLlib KMeansModel, optional
        Model to warm-start from. Matching clusters keep their ids. `k`, the feature columns and the
        preprocessing Params are inherited unless they are set.
    restarts : int, default 1
        Number of independent initializations. The result has the lowest cost on all rows.
    maxIter : int, default 100
        Maximum number of passes over all rows that update the centers.
    tol : float, default 0.0001
        Stop when the swaps of a pass reduce the cost by at most this fraction.
    shiftThreshold : float, optional
        Replaces `tol`: stop when no center moves farther than this distance, after scaling.
    sampleSize : int, optional
        Number of rows in each CLARA sample, at most 32,768. By default max(4,000, 4 k), with 2,000
        in place of 4,000 for sparse rows.
    numSamples : int, default 5
        Number of CLARA samples.
    seed : int, default 0
        Random seed. The same rows, Params and seed give the same model for any partitioning.
    sizeMin : float, optional
        Minimum row count of each cluster, or its minimum weight with `weightCol`.
        `summary.predictions` meets the size limits exactly, and `transform` adds each cluster's
        offset to its cost.
    sizeMax : float, optional
        Maximum row count of each cluster, or its maximum weight with `weightCol`.
    balanced : bool, default False
        Make the row counts differ by at most one, or the weights by at most the largest row weight.
    fixedCenters : list of rows, array or pandas.DataFrame, optional
        Centers in the input's units that count toward k and never move. They get the first ids, in
        their order, and may have no rows. `initialCenters` then lists only the other centers.
    trim : float, default 0.0
        Fraction of the rows (by weight), farthest from their centers, to leave out of seeding,
        scaling, the centers and the cost. They still get a cluster.
    outlierCol : str, optional
        Boolean output column: whether the row's distance exceeds the model's `outlierThreshold`.
    contamination : float, optional
        Fraction of the training rows (by weight) beyond `outlierThreshold`. By default `trim`, or
        else 0.01.
    groupCol : str, optional
        Column whose every value, including null, gets its own scaling and k clusters, or one
        cluster for each distinct row if it has fewer. At most 20,000 groups.
    neighborsCol : str, optional
        Output column of the nearest centers: an array of (cluster, distance), nearest first.
    numNeighbors : int, default 2
        Number of centers in `neighborsCol`. A model with fewer clusters lists all of them.
    initSteps : int, default 2
        Accepted for MLlib compatibility; has no effect.
    solver : str, default "auto"
        Accepted for MLlib compatibility; has no effect.
    maxBlockSizeInMB : float, default 0.0
        Accepted for MLlib compatibility; has no effect.
    intermediateStorageLevel : str, default "MEMORY_AND_DISK"
        Accepted for MLlib compatibility; has no effect.

    Examples
    --------
    >>> from centroidal import KMedoids
    >>> rows = [("a", 20, "basic"), ("b", 22, "basic"), ("c", 24, "basic"), ("d", 60, "premium")]
    >>> df = spark.createDataFrame(rows, ["customer", "age", "plan"])
    >>> estimator = KMedoids(inputCols=["age", "plan"], distanceMeasure="gower", idCol="customer")
    >>> estimator.fit(df).medoidIds
    ['b', 'd']
    """

    _model_class = KMedoidsModel
