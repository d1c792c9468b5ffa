"""The nearest several centers of each row."""

import numpy as np

from centroidal.cluster.model import FittedModel
from centroidal.kernels.matrix import Array, Matrix


def find_neighbors(model: FittedModel, values: Matrix, count: int) -> tuple[Array, Array]:
    """Return the ids of and distances to the `count` nearest centers, nearest first.

    `values` are valid raw rows. Both results have shape (row_count, min(count, k)). Ties are
    broken as in prediction. Size offsets are ignored.
    """
    preprocessor = model.preprocessor
    count = min(count, len(model.ids))
    indices = np.empty((values.shape[0], count), np.intp)
    reduced_distances = np.empty(indices.shape)
    for chunk in preprocessor.split_into_chunks(values.shape[0]):
        points, _ = preprocessor.transform_rows(values[chunk], keeps_float32=True)
        indices[chunk], reduced_distances[chunk] = model.center_index.find_neighbors(points, count)
    return model.ids[indices], preprocessor.distance.from_reduced(reduced_distances)
