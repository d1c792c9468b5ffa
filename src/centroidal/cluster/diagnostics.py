"""The warnings that a fit reports to the user."""

from collections.abc import Iterator

import numpy as np

from centroidal.cluster.preparation import PreparedDataset
from centroidal.data.blocks import Block
from centroidal.data.invalid_rows import InvalidRowCounts

_DOMINANT_VARIANCE_SHARE = 0.9
_VARIANCE_SAMPLE_SIZE = 2000


def generate_warnings(
    dataset: PreparedDataset, sample_rows: Block, converged: bool, invalid_rows: InvalidRowCounts
) -> Iterator[str]:
    """Yield warnings about skipped rows, non-convergence and a dominant feature."""
    max_iter = dataset.request.settings.max_iter
    if invalid_rows.skipped_row_count:
        yield format_skipped_rows_warning(invalid_rows, dataset.dataset_statistics.row_count)
    if not converged and max_iter:
        yield (
            f"Stopped at the cap of {max_iter} passes before convergence."
            " Raise maxIter (--max-iter) to continue."
        )
    yield from _generate_dominance_warning(dataset, sample_rows)


def format_skipped_rows_warning(invalid_rows: InvalidRowCounts, row_count: int) -> str:
    """Return the warning for `invalid_rows` among `row_count` rows."""
    return (
        f"Skipped {invalid_rows.skipped_row_count:,} of {row_count:,} rows, which get no cluster."
        f" Invalid values: {invalid_rows}."
    )


def _generate_dominance_warning(dataset: PreparedDataset, sample_rows: Block) -> Iterator[str]:
    preprocessor = dataset.preprocessor
    schema = dataset.feature_schema
    is_scaled = preprocessor.scale is not None
    if is_scaled or preprocessor.is_sparse_input or not preprocessor.distance.is_scalable:
        return
    rows = sample_rows[:: -(-len(sample_rows) // _VARIANCE_SAMPLE_SIZE)]
    values = preprocessor.encode_rows(rows.values)
    centered = values - np.average(values, axis=0, weights=rows.weights)
    variances = rows.weights @ centered**2
    index = int(variances.argmax())
    if len(variances) > 1 and variances[index] > _DOMINANT_VARIANCE_SHARE * variances.sum():
        name = (
            f"{schema.label}[{index}]"
            if schema.is_vector
            else schema.get_feature_names(one_hot=True)[index]
        )
        yield (
            f"{name!r} holds {variances[index] / variances.sum():.1%} of the variance, so it"
            " dominates the clustering. To weight the features equally, use --scaling standard"
            ' (scaling="standard").'
        )
