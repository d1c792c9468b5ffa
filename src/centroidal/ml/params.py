"""The settings as pyspark.ml Params, with typed getters and setters.

`centroidal.settings` defines the defaults and the validation. The declarations here are explicit so
that editors and type checkers see them. A test checks that they cover every setting.
"""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self

from pyspark.ml.clustering import KMeansModel as MLlibKMeansModel
from pyspark.ml.param import Param, Params
from pyspark.ml.param.shared import (
    HasDistanceMeasure,
    HasFeaturesCol,
    HasMaxBlockSizeInMB,
    HasMaxIter,
    HasPredictionCol,
    HasSeed,
    HasSolver,
    HasTol,
)

from centroidal.settings import PARAMS, Settings

if TYPE_CHECKING:
    from centroidal.ml.models import ClusterModel

type InitialCenters = Iterable[Any]
type InitialModel = ClusterModel | MLlibKMeansModel | str | os.PathLike[str]

# Params of MLlib's solver, with MLlib's defaults. Accepted so that MLlib programs run unchanged.
_IGNORED_MLLIB_DEFAULTS = {
    "initSteps": 2,
    "solver": "auto",
    "maxBlockSizeInMB": 0.0,
    "intermediateStorageLevel": "MEMORY_AND_DISK",
}
PARAM_DEFAULTS = {
    name: setting.default for name, setting in PARAMS.items()
} | _IGNORED_MLLIB_DEFAULTS

# Marks an omitted argument of setParams, where None means "restore the default".
_UNCHANGED: Any = sentinel("UNCHANGED")


def _convert_numpy_value(value: Any) -> Any:
    """Convert NumPy scalars and arrays to Python types: Spark saves a parameter grid as JSON."""
    return value.tolist() if hasattr(value, "tolist") else value


def _create_param(name: str) -> Param[Any]:
    setting = PARAMS.get(name)
    description = setting.help if setting else "Accepted for MLlib compatibility; has no effect."
    converter = None if setting and setting.value_type is object else _convert_numpy_value
    return Param(Params._dummy(), name, description, converter)


class ClusterParams(
    HasFeaturesCol,
    HasPredictionCol,
    HasDistanceMeasure,
    HasMaxIter,
    HasTol,
    HasSeed,
    HasSolver,
    HasMaxBlockSizeInMB,
):
    """The Params that the estimators and the models share. `KMeans` documents each of them.

    Values are validated when they are used, because a parameter grid bypasses the setters.
    """

    # The mixins supply getters. Their Params are redeclared, because their type converters would
    # raise TypeError before the settings are validated. HasInputCols and HasWeightCol are not
    # used, because their getters cannot return None.
    k: Param[int] = _create_param("k")
    featuresCol: Param[str] = _create_param("featuresCol")
    inputCols: Param[list[str] | None] = _create_param("inputCols")
    categoricalCols: Param[list[str] | None] = _create_param("categoricalCols")
    weightCol: Param[str | None] = _create_param("weightCol")
    idCol: Param[str | None] = _create_param("idCol")
    predictionCol: Param[str] = _create_param("predictionCol")
    distanceCol: Param[str | None] = _create_param("distanceCol")
    distanceMeasure: Param[str] = _create_param("distanceMeasure")
    scaling: Param[str] = _create_param("scaling")
    missing: Param[str] = _create_param("missing")
    maxSkipped: Param[float] = _create_param("maxSkipped")
    nullValues: Param[list[str] | None] = _create_param("nullValues")
    initMode: Param[str] = _create_param("initMode")
    initialCenters: Param[InitialCenters | None] = _create_param("initialCenters")
    initialModel: Param[InitialModel | None] = _create_param("initialModel")
    restarts: Param[int] = _create_param("restarts")
    maxIter: Param[int] = _create_param("maxIter")
    tol: Param[float] = _create_param("tol")
    shiftThreshold: Param[float | None] = _create_param("shiftThreshold")
    sampleSize: Param[int | None] = _create_param("sampleSize")
    numSamples: Param[int] = _create_param("numSamples")
    seed: Param[int] = _create_param("seed")
    sizeMin: Param[float | None] = _create_param("sizeMin")
    sizeMax: Param[float | None] = _create_param("sizeMax")
    balanced: Param[bool] = _create_param("balanced")
    fixedCenters: Param[InitialCenters | None] = _create_param("fixedCenters")
    trim: Param[float] = _create_param("trim")
    outlierCol: Param[str | None] = _create_param("outlierCol")
    contamination: Param[float | None] = _create_param("contamination")
    groupCol: Param[str | None] = _create_param("groupCol")
    neighborsCol: Param[str | None] = _create_param("neighborsCol")
    numNeighbors: Param[int] = _create_param("numNeighbors")
    initSteps: Param[int] = _create_param("initSteps")
    solver: Param[str] = _create_param("solver")
    maxBlockSizeInMB: Param[float] = _create_param("maxBlockSizeInMB")
    intermediateStorageLevel: Param[str] = _create_param("intermediateStorageLevel")

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(**PARAM_DEFAULTS)

    def setParams(
        self,
        *,
        k: int | None = _UNCHANGED,
        featuresCol: str | None = _UNCHANGED,
        inputCols: list[str] | None = _UNCHANGED,
        categoricalCols: list[str] | None = _UNCHANGED,
        weightCol: str | None = _UNCHANGED,
        idCol: str | None = _UNCHANGED,
        predictionCol: str | None = _UNCHANGED,
        distanceCol: str | None = _UNCHANGED,
        distanceMeasure: str | None = _UNCHANGED,
        scaling: str | None = _UNCHANGED,
        missing: str | None = _UNCHANGED,
        maxSkipped: float | None = _UNCHANGED,
        nullValues: list[str] | None = _UNCHANGED,
        initMode: str | None = _UNCHANGED,
        initialCenters: InitialCenters | None = _UNCHANGED,
        initialModel: InitialModel | None = _UNCHANGED,
        restarts: int | None = _UNCHANGED,
        maxIter: int | None = _UNCHANGED,
        tol: float | None = _UNCHANGED,
        shiftThreshold: float | None = _UNCHANGED,
        sampleSize: int | None = _UNCHANGED,
        numSamples: int | None = _UNCHANGED,
        seed: int | None = _UNCHANGED,
        sizeMin: float | None = _UNCHANGED,
        sizeMax: float | None = _UNCHANGED,
        balanced: bool | None = _UNCHANGED,
        fixedCenters: InitialCenters | None = _UNCHANGED,
        trim: float | None = _UNCHANGED,
        outlierCol: str | None = _UNCHANGED,
        contamination: float | None = _UNCHANGED,
        groupCol: str | None = _UNCHANGED,
        neighborsCol: str | None = _UNCHANGED,
        numNeighbors: int | None = _UNCHANGED,
        initSteps: int | None = _UNCHANGED,
        solver: str | None = _UNCHANGED,
        maxBlockSizeInMB: float | None = _UNCHANGED,
        intermediateStorageLevel: str | None = _UNCHANGED,
    ) -> Self:
        """Set several Params. None restores a default, and omitted Params keep their values."""
        self._update_params(locals())
        return self

    def _update_params(self, arguments: Mapping[str, Any]) -> None:
        """Apply `arguments`, the `locals()` of a function with one parameter for each Param."""
        for name in PARAM_DEFAULTS:
            value = arguments[name]
            if value is None:
                self.clear(self.getParam(name))
            elif value is not _UNCHANGED:
                self._set(**{name: value})

    def getK(self) -> int:
        """Return the value of `k`."""
        return self.getOrDefault(self.k)

    def setK(self, value: int | None) -> Self:
        """Set `k`. None restores the default."""
        return self.setParams(k=value)

    def setFeaturesCol(self, value: str | None) -> Self:
        """Set `featuresCol`. None restores the default."""
        return self.setParams(featuresCol=value)

    def getInputCols(self) -> list[str] | None:
        """Return the value of `inputCols`."""
        return self.getOrDefault(self.inputCols)

    def setInputCols(self, value: list[str] | None) -> Self:
        """Set `inputCols`. None restores the default."""
        return self.setParams(inputCols=value)

    def getCategoricalCols(self) -> list[str] | None:
        """Return the value of `categoricalCols`."""
        return self.getOrDefault(self.categoricalCols)

    def setCategoricalCols(self, value: list[str] | None) -> Self:
        """Set `categoricalCols`. None restores the default."""
        return self.setParams(categoricalCols=value)

    def getWeightCol(self) -> str | None:
        """Return the value of `weightCol`."""
        return self.getOrDefault(self.weightCol)

    def setWeightCol(self, value: str | None) -> Self:
        """Set `weightCol`. None restores the default."""
        return self.setParams(weightCol=value)

    def getIdCol(self) -> str | None:
        """Return the value of `idCol`."""
        return self.getOrDefault(self.idCol)

    def setIdCol(self, value: str | None) -> Self:
        """Set `idCol`. None restores the default."""
        return self.setParams(idCol=value)

    def setPredictionCol(self, value: str | None) -> Self:
        """Set `predictionCol`. None restores the default."""
        return self.setParams(predictionCol=value)

    def getDistanceCol(self) -> str | None:
        """Return the value of `distanceCol`."""
        return self.getOrDefault(self.distanceCol)

    def setDistanceCol(self, value: str | None) -> Self:
        """Set `distanceCol`. None restores the default."""
        return self.setParams(distanceCol=value)

    def setDistanceMeasure(self, value: str | None) -> Self:
        """Set `distanceMeasure`. None restores the default."""
        return self.setParams(distanceMeasure=value)

    def getScaling(self) -> str:
        """Return the value of `scaling`."""
        return self.getOrDefault(self.scaling)

    def setScaling(self, value: str | None) -> Self:
        """Set `scaling`. None restores the default."""
        return self.setParams(scaling=value)

    def getMissing(self) -> str:
        """Return the value of `missing`."""
        return self.getOrDefault(self.missing)

    def setMissing(self, value: str | None) -> Self:
        """Set `missing`. None restores the default."""
        return self.setParams(missing=value)

    def getMaxSkipped(self) -> float:
        """Return the value of `maxSkipped`."""
        return self.getOrDefault(self.maxSkipped)

    def setMaxSkipped(self, value: float | None) -> Self:
        """Set `maxSkipped`. None restores the default."""
        return self.setParams(maxSkipped=value)

    def getNullValues(self) -> list[str] | None:
        """Return the value of `nullValues`."""
        return self.getOrDefault(self.nullValues)

    def setNullValues(self, value: list[str] | None) -> Self:
        """Set `nullValues`. None restores the default."""
        return self.setParams(nullValues=value)

    def getInitMode(self) -> str:
        """Return the value of `initMode`."""
        return self.getOrDefault(self.initMode)

    def setInitMode(self, value: str | None) -> Self:
        """Set `initMode`. None restores the default."""
        return self.setParams(initMode=value)

    def getInitialCenters(self) -> InitialCenters | None:
        """Return the value of `initialCenters`."""
        return self.getOrDefault(self.initialCenters)

    def setInitialCenters(self, value: InitialCenters | None) -> Self:
        """Set `initialCenters`. None restores the default."""
        return self.setParams(initialCenters=value)

    def getInitialModel(self) -> InitialModel | None:
        """Return the value of `initialModel`."""
        return self.getOrDefault(self.initialModel)

    def setInitialModel(self, value: InitialModel | None) -> Self:
        """Set `initialModel`. None restores the default."""
        return self.setParams(initialModel=value)

    def getRestarts(self) -> int:
        """Return the value of `restarts`."""
        return self.getOrDefault(self.restarts)

    def setRestarts(self, value: int | None) -> Self:
        """Set `restarts`. None restores the default."""
        return self.setParams(restarts=value)

    def setMaxIter(self, value: int | None) -> Self:
        """Set `maxIter`. None restores the default."""
        return self.setParams(maxIter=value)

    def setTol(self, value: float | None) -> Self:
        """Set `tol`. None restores the default."""
        return self.setParams(tol=value)

    def getShiftThreshold(self) -> float | None:
        """Return the value of `shiftThreshold`."""
        return self.getOrDefault(self.shiftThreshold)

    def setShiftThreshold(self, value: float | None) -> Self:
        """Set `shiftThreshold`. None restores the default."""
        return self.setParams(shiftThreshold=value)

    def getSampleSize(self) -> int | None:
        """Return the value of `sampleSize`."""
        return self.getOrDefault(self.sampleSize)

    def setSampleSize(self, value: int | None) -> Self:
        """Set `sampleSize`. None restores the default."""
        return self.setParams(sampleSize=value)

    def getNumSamples(self) -> int:
        """Return the value of `numSamples`."""
        return self.getOrDefault(self.numSamples)

    def setNumSamples(self, value: int | None) -> Self:
        """Set `numSamples`. None restores the default."""
        return self.setParams(numSamples=value)

    def setSeed(self, value: int | None) -> Self:
        """Set `seed`. None restores the default."""
        return self.setParams(seed=value)

    def getSizeMin(self) -> float | None:
        """Return the value of `sizeMin`."""
        return self.getOrDefault(self.sizeMin)

    def setSizeMin(self, value: float | None) -> Self:
        """Set `sizeMin`. None restores the default."""
        return self.setParams(sizeMin=value)

    def getSizeMax(self) -> float | None:
        """Return the value of `sizeMax`."""
        return self.getOrDefault(self.sizeMax)

    def setSizeMax(self, value: float | None) -> Self:
        """Set `sizeMax`. None restores the default."""
        return self.setParams(sizeMax=value)

    def getBalanced(self) -> bool:
        """Return the value of `balanced`."""
        return self.getOrDefault(self.balanced)

    def setBalanced(self, value: bool | None) -> Self:
        """Set `balanced`. None restores the default."""
        return self.setParams(balanced=value)

    def getFixedCenters(self) -> InitialCenters | None:
        """Return the value of `fixedCenters`."""
        return self.getOrDefault(self.fixedCenters)

    def setFixedCenters(self, value: InitialCenters | None) -> Self:
        """Set `fixedCenters`. None restores the default."""
        return self.setParams(fixedCenters=value)

    def getTrim(self) -> float:
        """Return the value of `trim`."""
        return self.getOrDefault(self.trim)

    def setTrim(self, value: float | None) -> Self:
        """Set `trim`. None restores the default."""
        return self.setParams(trim=value)

    def getOutlierCol(self) -> str | None:
        """Return the value of `outlierCol`."""
        return self.getOrDefault(self.outlierCol)

    def setOutlierCol(self, value: str | None) -> Self:
        """Set `outlierCol`. None restores the default."""
        return self.setParams(outlierCol=value)

    def getContamination(self) -> float | None:
        """Return the value of `contamination`."""
        return self.getOrDefault(self.contamination)

    def setContamination(self, value: float | None) -> Self:
        """Set `contamination`. None restores the default."""
        return self.setParams(contamination=value)

    def getGroupCol(self) -> str | None:
        """Return the value of `groupCol`."""
        return self.getOrDefault(self.groupCol)

    def setGroupCol(self, value: str | None) -> Self:
        """Set `groupCol`. None restores the default."""
        return self.setParams(groupCol=value)

    def getNeighborsCol(self) -> str | None:
        """Return the value of `neighborsCol`."""
        return self.getOrDefault(self.neighborsCol)

    def setNeighborsCol(self, value: str | None) -> Self:
        """Set `neighborsCol`. None restores the default."""
        return self.setParams(neighborsCol=value)

    def getNumNeighbors(self) -> int:
        """Return the value of `numNeighbors`."""
        return self.getOrDefault(self.numNeighbors)

    def setNumNeighbors(self, value: int | None) -> Self:
        """Set `numNeighbors`. None restores the default."""
        return self.setParams(numNeighbors=value)

    def getInitSteps(self) -> int:
        """Return the value of `initSteps`."""
        return self.getOrDefault(self.initSteps)

    def setInitSteps(self, value: int | None) -> Self:
        """Set `initSteps`. None restores the default."""
        return self.setParams(initSteps=value)

    def setSolver(self, value: str | None) -> Self:
        """Set `solver`. None restores the default."""
        return self.setParams(solver=value)

    def setMaxBlockSizeInMB(self, value: float | None) -> Self:
        """Set `maxBlockSizeInMB`. None restores the default."""
        return self.setParams(maxBlockSizeInMB=value)

    def getIntermediateStorageLevel(self) -> str:
        """Return the value of `intermediateStorageLevel`."""
        return self.getOrDefault(self.intermediateStorageLevel)

    def setIntermediateStorageLevel(self, value: str | None) -> Self:
        """Set `intermediateStorageLevel`. None restores the default."""
        return self.setParams(intermediateStorageLevel=value)


def get_settings(stage: ClusterParams) -> Settings:
    """Return the validated Param values of `stage`, or raise InputError."""
    values = {
        setting.field: setting.validate_value(stage.getOrDefault(name))
        for name, setting in PARAMS.items()
    }
    return Settings(**values)


def get_feature_columns(settings: Settings) -> list[str]:
    """Return `inputCols` if it is set, otherwise `[featuresCol]`."""
    return [settings.features_col] if settings.input_cols is None else settings.input_cols
