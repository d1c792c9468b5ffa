"""The saved format of a model: a JSON description, and a table of the rows of its arrays."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from centroidal.cluster.algorithms import get_algorithm
from centroidal.cluster.groups.model import GroupedModel, Model, list_models
from centroidal.cluster.model import FittedModel
from centroidal.data.groups import GroupColumn
from centroidal.data.preprocessing import Preprocessor
from centroidal.data.schema import FeatureColumn, FeatureSchema
from centroidal.errors import InputError
from centroidal.kernels.distances import get_distance
from centroidal.kernels.matrix import Array, Matrix, flatten_matrix, is_sparse, to_dense
from centroidal.serialization.checksums import sort_rows

# The keys in this module are part of the saved format, and independent of internal names.
_PREPROCESSOR_ARRAYS = {"used", "fill", "levels", "log_mask", "shift", "scale", "whitener"}


def encode_model(model: Model) -> tuple[dict[str, Any], pa.Table]:
    """Return the JSON description and the table of `model`.

    The description of a grouped model has the keys of each group's own model under "groups", and
    its table has the rows of an array's groups one after the other.
    """
    models = list_models(model)
    feature_schema = model.feature_schema
    descriptions, arrays = zip(*map(_encode_clusters, models), strict=True)
    description = {
        "algorithm": models[0].algorithm,
        "distance": models[0].preprocessor.distance.name,
        "columns": [_encode_column(column) for column in feature_schema.columns],
        "nullValues": feature_schema.null_values,
        "keepsGaps": feature_schema.allow_missing,
        "checksRawRows": feature_schema.domain is not None,
    }
    if isinstance(model, GroupedModel):
        description |= {
            "groupColumn": {"name": model.group_column.name, "type": model.group_column.value_type},
            "groups": [
                {"key": key} | item for key, item in zip(model.keys, descriptions, strict=True)
            ],
            "retiredGroups": [
                {"key": key, "nextId": next_id} for key, next_id in model.retired_next_ids.items()
            ],
        }
    else:
        description |= descriptions[0]
        # The keys keep the order of earlier format versions, so that equal models have equal text.
        leading_keys = ("algorithm", "distance", "ids", "nextId", "sizes")
        description = {key: description[key] for key in leading_keys} | description
    table = pa.concat_tables(
        _encode_arrays(name, [item[name] for item in arrays if name in item])
        for name in dict.fromkeys(chain.from_iterable(arrays))
    )
    if (ids := models[0].medoid_ids) is not None:
        id_arrays = [item.medoid_ids for item in models]
        padding = pa.nulls(len(table) - len(model.ids), ids.type)
        table = table.append_column("medoid_id", pa.concat_arrays([*id_arrays, padding]))
    return description, table


def decode_model(description: dict[str, Any], table: pa.Table) -> Model:
    """Return the model that `encode_model` encoded, in any format version."""
    table = sort_rows(table)

    def select_rows(name: str) -> pa.Table:
        is_selected = pc.equal(table["array"], name)
        return table.slice(max(0, pc.index(is_selected, True).as_py()), pc.sum(is_selected).as_py())

    groups = description.get("groups", [description])
    names = {name for group in groups for name in group["shapes"]}
    if unknown_names := names - _PREPROCESSOR_ARRAYS - {"center", "point"}:
        raise InputError(
            f"The saved model has unknown arrays {sorted(unknown_names)}. Upgrade centroidal."
        )
    readers = {name: _ArrayReader(select_rows(name)) for name in names}
    feature_schema = FeatureSchema(
        tuple(map(_decode_column, description["columns"])),
        tuple(description["nullValues"]),
        description["keepsGaps"],
        get_distance(description["distance"]) if description["checksRawRows"] else None,
    )
    medoid_ids = None
    if "medoid_id" in table.column_names:
        medoid_ids = select_rows("center")["medoid_id"].combine_chunks()
    models = []
    for group in groups:
        rows = slice(start := readers["center"].row_index, start + len(group["ids"]))
        arrays = {name: readers[name].read_array(shape) for name, shape in group["shapes"].items()}
        # Unlike a slice, a copy is pickled without the other groups' ids.
        group_ids = None if medoid_ids is None else pa.concat_arrays([medoid_ids[rows]])
        models.append(_decode_clusters(description | group, arrays, feature_schema, group_ids))
    if "groups" not in description:
        return models[0]
    return GroupedModel(
        GroupColumn(description["groupColumn"]["name"], description["groupColumn"]["type"]),
        feature_schema,
        tuple(group["key"] for group in groups),
        tuple(models),
        {group["key"]: group["nextId"] for group in description["retiredGroups"]},
    )


def _encode_clusters(model: FittedModel) -> tuple[dict[str, Any], dict[str, Matrix]]:
    """Return the keys and arrays that differ between the groups of a model."""
    preprocessor = model.preprocessor
    points = sparse.csr_array(model.centers) if preprocessor.keeps_sparsity else model.centers
    arrays = {"center": model.center_values, "point": points}
    arrays |= {
        name: array for name, array in _get_arrays(preprocessor).items() if array is not None
    }
    description = {
        "ids": model.ids.tolist(),
        "nextId": model.next_id,
        "sizes": model.sizes.tolist(),
        "width": preprocessor.feature_count,
        "sparseInput": bool(preprocessor.is_sparse_input),
        "shapes": {name: list(map(int, array.shape)) for name, array in arrays.items()},
        "offsets": None if model.offsets is None else model.offsets.tolist(),
        "outlierThreshold": model.outlier_threshold,
        "isFixed": None if model.is_fixed is None else model.is_fixed.tolist(),
    }
    return {key: value for key, value in description.items() if value is not None}, arrays


def _decode_clusters(
    description: dict[str, Any],
    arrays: dict[str, Matrix],
    feature_schema: FeatureSchema,
    medoid_ids: pa.Array | None,
) -> FittedModel:
    has_medoids = get_algorithm(description["algorithm"]).has_medoids
    is_fixed = np.array(description["isFixed"]) if "isFixed" in description else None
    has_fixed_values = is_fixed is not None and not has_medoids and "used" not in arrays
    return FittedModel(
        description["algorithm"],
        feature_schema,
        _decode_preprocessor(description, arrays),
        arrays["point"] if has_medoids else to_dense(arrays["point"]),
        np.array(description["ids"], np.int32),
        description["nextId"],
        np.array(description["sizes"], np.int64),
        arrays["center"] if has_medoids else None,
        medoid_ids,
        offsets=np.array(description["offsets"], np.float64) if "offsets" in description else None,
        outlier_threshold=description.get("outlierThreshold"),
        is_fixed=is_fixed,
        fixed_values=arrays["center"][is_fixed] if has_fixed_values else None,
    )


def _get_arrays(preprocessor: Preprocessor) -> dict[str, Array | None]:
    return {
        "used": preprocessor.used_columns,
        "fill": preprocessor.fill_values,
        "levels": preprocessor.category_counts,
        "log_mask": preprocessor.log_mask,
        "shift": preprocessor.shift,
        "scale": preprocessor.scale,
        "whitener": preprocessor.whitener,
    }


def _decode_preprocessor(description: dict[str, Any], arrays: dict[str, Array]) -> Preprocessor:
    def get_array(name: str, dtype: type = np.float64) -> Array | None:
        return arrays[name].astype(dtype) if name in arrays else None

    return Preprocessor(
        get_distance(description["distance"]),
        description["width"],
        description["sparseInput"],
        used_columns=get_array("used", np.int32),
        fill_values=get_array("fill"),
        category_counts=get_array("levels", np.int64),
        log_mask=get_array("log_mask", np.bool_),
        shift=get_array("shift"),
        scale=get_array("scale"),
        whitener=get_array("whitener"),
    )


def _encode_column(column: FeatureColumn) -> dict[str, Any]:
    return {
        "name": column.name,
        "kind": column.logical_type,
        "decimal": column.decimal,
        "categories": column.categories,
        "commonest": column.mode_index,
        "date_order": column.date_order,
        "naive_is_utc": column.naive_is_utc,
    } | ({"path": column.path} if column.path else {})


def _decode_column(saved: dict[str, Any]) -> FeatureColumn:
    return FeatureColumn(
        name=saved["name"],
        logical_type=saved["kind"],
        decimal=saved["decimal"],
        categories=tuple(saved["categories"]),
        mode_index=saved["commonest"],
        date_order=saved.get("date_order", ""),  # these two are absent in format version 1
        naive_is_utc=saved.get("naive_is_utc", False),
        path=tuple(saved.get("path", ())),
    )


def _encode_arrays(name: str, arrays: Sequence[Matrix]) -> pa.Table:
    """Return a table row for each row of `arrays`. A dense row has null indices."""
    matrices = [flatten_matrix(item if is_sparse(item) else np.atleast_2d(item)) for item in arrays]
    lengths = np.concatenate([np.diff(matrix.indptr) for matrix in matrices])
    is_dense = np.repeat(
        [matrix.indices is None for matrix in matrices],
        [len(matrix.indptr) - 1 for matrix in matrices],
    )
    indices = [matrix.indices for matrix in matrices if matrix.indices is not None]
    values = [matrix.data for matrix in matrices]
    return pa.table(
        {
            "array": [name] * len(lengths),
            "row": np.arange(len(lengths), dtype=np.int32),
            "indices": pa.ListArray.from_arrays(
                _compute_offsets(lengths * ~is_dense),
                np.concatenate([np.empty(0, np.int32), *indices]),
                mask=pa.array(is_dense),
            ),
            "values": pa.ListArray.from_arrays(
                _compute_offsets(lengths), values[0] if len(values) == 1 else np.concatenate(values)
            ),
        }
    )


def _compute_offsets(lengths: Array) -> Array:
    return np.append(0, np.cumsum(lengths)).astype(np.int32)


class _ArrayReader:
    """Reads the arrays of `_encode_arrays` in order."""

    def __init__(self, rows: pa.Table) -> None:
        values = rows["values"]
        indices = rows["indices"].combine_chunks()
        self.row_index = 0
        self._is_dense = np.asarray(indices.is_null())
        self._values = np.concatenate([np.empty(0), *(chunk.flatten() for chunk in values.chunks)])
        self._indices = np.array(indices.flatten(), np.int32)
        lengths = np.asarray(pc.list_value_length(values))
        self._value_offsets = _compute_offsets(lengths)
        self._index_offsets = _compute_offsets(lengths * ~self._is_dense)

    def read_array(self, shape: list[int]) -> Matrix:
        start = self.row_index
        self.row_index = end = start + (shape[0] if len(shape) == 2 else 1)
        offsets = self._value_offsets[start : end + 1]
        data = self._values[offsets[0] : offsets[-1]]
        if self._is_dense[start]:
            return data.reshape(shape)
        indices = self._indices[self._index_offsets[start] : self._index_offsets[end]]
        return sparse.csr_array((data, indices, offsets - offsets[0]), tuple(shape))
