"""External scores: the agreement of the clusters with known labels, over all rows."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.special import entr

from centroidal.cluster.model import FittedModel
from centroidal.data.blocks import PackedBlock
from centroidal.data.parsing import is_string_type
from centroidal.data.schema import normalize_categories
from centroidal.errors import InputError
from centroidal.kernels.matrix import Array

MAX_LABEL_COUNT = 10_000
MAX_CONTINGENCY_CELLS = 1 << 21


@dataclass
class ContingencyTable:
    """For each label, its row count by center index."""

    label_column: str
    max_label_count: int
    counts: dict[Any, Counter[int]] = field(default_factory=dict)

    def get_counter(self, label: Any) -> Counter[int]:
        """Return the counter of `label`, adding it if `max_label_count` allows."""
        if label not in self.counts and len(self.counts) == self.max_label_count:
            raise InputError(
                f"The label column {self.label_column!r} has more than {self.max_label_count:,}"
                " different values. Set labelCol (--label-col) to a column of class labels."
            )
        return self.counts.setdefault(label, Counter())

    def merge(self, other: ContingencyTable) -> None:
        """Add the counts of another partition."""
        for label, counts in other.counts.items():
            self.get_counter(label).update(counts)


@dataclass(frozen=True)
class ContingencyAggregator:
    """Counts blocks whose ids hold the labels. Rows without a label or a cluster are excluded."""

    model: FittedModel
    label_column: str
    nbytes = 1 << 20

    def start(self) -> ContingencyTable:
        """Return an empty table."""
        max_label_count = min(MAX_LABEL_COUNT, MAX_CONTINGENCY_CELLS // len(self.model.ids))
        return ContingencyTable(self.label_column, max_label_count)

    def add(self, table: ContingencyTable, packed: PackedBlock) -> None:
        """Add `packed` to `table`."""
        for block in self.model.preprocessor.transform_blocks([packed]):
            labels = block.ids
            assert labels is not None
            if is_string_type(labels.type):
                labels = normalize_categories(labels, self.model.feature_schema.null_values)
            center_indices, _ = self.model.center_index.find_nearest(block.points)
            pairs = pa.table({"label": labels, "center": center_indices})
            pairs = pairs.filter(pc.invert(pc.is_null(labels, nan_is_null=True)))
            groups = pairs.group_by(["label", "center"], use_threads=False)
            for group in groups.aggregate([([], "count_all")]).to_pylist():
                table.get_counter(group["label"])[group["center"]] += group["count_all"]


def compute_external_scores(table: ContingencyTable, ids: Array) -> dict[str, Any]:
    """Return the adjusted Rand index, the normalized mutual information and the dense table."""
    labels = sorted(table.counts)
    if all(isinstance(label, str) and label.isdecimal() for label in labels):
        labels.sort(key=len)  # numeric order for integers that were read as text
    counts = np.zeros((len(labels), len(ids)), np.int64)
    for row, label in zip(counts, labels, strict=True):
        row[list(table.counts[label])] = list(table.counts[label].values())
    return {
        "adjusted_rand": _compute_adjusted_rand(counts) if labels else None,
        "normalized_mutual_info": _compute_normalized_mutual_info(counts) if labels else None,
        "contingency": {"labels": labels, "clusters": ids.tolist(), "counts": counts.tolist()},
    }


def _compute_adjusted_rand(counts: Array) -> float:
    """Return Hubert and Arabie's index. Pair counts overflow int64, so they are Python integers."""
    joint_pairs, label_pairs, cluster_pairs, total_pairs = (
        sum(count * (count - 1) for count in sizes[sizes > 0].tolist())
        for sizes in (counts, counts.sum(axis=1), counts.sum(axis=0), counts.sum(keepdims=True))
    )
    expected = label_pairs * cluster_pairs
    denominator = (label_pairs + cluster_pairs) * total_pairs - 2 * expected
    return float(2 * (joint_pairs * total_pairs - expected) / denominator) if denominator else 1.0


def _compute_normalized_mutual_info(counts: Array) -> float:
    """Return the mutual information divided by the arithmetic mean of the two entropies."""
    joint_entropy, label_entropy, cluster_entropy = (
        entr(sizes / counts.sum()).sum()
        for sizes in (counts, counts.sum(axis=1), counts.sum(axis=0))
    )
    entropy_sum = label_entropy + cluster_entropy
    if not entropy_sum:
        return 1.0
    return float(np.clip(2 * (entropy_sum - joint_entropy) / entropy_sum, 0, 1))
