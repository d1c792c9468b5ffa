"""Generated and public datasets, and the cost function that evaluates every library's centers."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy import sparse
from scipy.spatial.distance import cdist

FILE_COUNT = 8
_COST_BATCH_PAIRS = 1 << 23
_WORDS_PER_DOCUMENT = 120


@dataclass(frozen=True)
class Mixture:
    """A mixture of k unit-variance components of unequal size."""

    row_count: int
    feature_count: int
    k: int
    dtype: str = "float64"
    center_std: float = 2.0

    def generate(self, seed: int, heavy_tails: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows, shape (row_count, feature_count), and each row's component."""
        rng = np.random.default_rng(seed)
        centers = rng.normal(0, self.center_std, (self.k, self.feature_count)).astype(self.dtype)
        labels = rng.choice(self.k, self.row_count, p=rng.dirichlet(np.full(self.k, 2.0)))
        rows = rng.standard_normal((self.row_count, self.feature_count), self.dtype)
        if heavy_tails:  # Student's t with 2.5 degrees of freedom
            rows /= np.sqrt(rng.chisquare(2.5, (self.row_count, 1)) / 2.5)
        rows += centers[labels]
        return rows, labels

    def generate_rows(self, seed: int) -> np.ndarray:
        """Return only the rows of `generate`."""
        return self.generate(seed)[0]


MIXTURES = {
    "tall": Mixture(10_000_000, 8, 16),
    "mid": Mixture(2_000_000, 32, 100, center_std=0.9),
    "wide": Mixture(500_000, 256, 512, "float32", 0.35),
}
BASE_MIXTURE = Mixture(2_000_000, 12, 30)
VARIANTS = ["uniform noise", "heavy tails", "sorted by group", "duplicates", "2,000 rows"]
PUBLIC_DATASET_K = {"skin": 25, "birch1": 100, "mnist10k": 10}


@dataclass(frozen=True)
class ParquetDataset:
    """Parquet files in two splits: `full`, and a small `warmup` subset."""

    directory: Path
    k: int

    @staticmethod
    def from_rows(
        directory: Path, rows: np.ndarray, k: int, file_count: int = FILE_COUNT
    ) -> ParquetDataset:
        """Write both splits, with `rows` as one array column."""
        write_parquet_files(directory / "full", rows, file_count)
        write_parquet_files(directory / "warmup", get_warmup_rows(rows))
        return ParquetDataset(directory, k)

    def load_rows(self) -> np.ndarray:
        """Return the full split, shape (row_count, feature_count)."""
        features = pq.read_table(self.directory / "full")["features"].combine_chunks()
        return np.array(features.flatten()).reshape(len(features), -1)

    def read_frame(self, spark, split: str = "full", as_vector: bool = False):
        """Return a split as a DataFrame. `as_vector` converts the array column to a Vector."""
        return self.convert_features(spark.read.parquet(str(self.directory / split)), as_vector)

    @staticmethod
    def convert_features(frame, as_vector: bool):
        """Return `frame`, with its array column converted to a Vector if `as_vector` is set."""
        from pyspark.ml.functions import array_to_vector

        return frame.withColumn("features", array_to_vector("features")) if as_vector else frame


def get_warmup_rows(rows: np.ndarray) -> np.ndarray:
    """Return the first 2% of `rows`, and at least 1,000."""
    return rows[: max(len(rows) // 50, 1000)]


def write_parquet_files(directory: Path, rows: np.ndarray, file_count: int = FILE_COUNT) -> None:
    """Write `rows` as the array column `features`, split evenly over `file_count` files."""
    directory.mkdir(parents=True)
    for file_index, file_rows in enumerate(np.array_split(rows, file_count)):
        offsets = np.arange(len(file_rows) + 1, dtype=np.int32) * file_rows.shape[1]
        table = pa.table({"features": pa.ListArray.from_arrays(offsets, file_rows.ravel())})
        pq.write_table(table, directory / f"part-{file_index:04}.parquet")


def generate_variant(name: str, seed: int) -> np.ndarray:
    """Return the rows of one of the `VARIANTS` of `BASE_MIXTURE`."""
    rows, labels = BASE_MIXTURE.generate(seed, heavy_tails=name == "heavy tails")
    rng = np.random.default_rng(seed + 1)
    match name:
        case "uniform noise":
            return rng.random(rows.shape)
        case "2,000 rows":
            return rows[:2000]
        case "sorted by group":
            return rows[np.argsort(labels)]
        case "duplicates":
            return rows[rng.zipf(1.1, len(rows)) % 500_000]
    return rows


def load_public_dataset(data_directory: Path, name: str) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the rows of a public dataset, and its labels if it has any."""
    import pandas as pd

    table = pd.read_csv(data_directory / "quality" / f"{name}.csv.gz")
    labels = table.pop("label").to_numpy() if "label" in table else None
    return np.ascontiguousarray(table.to_numpy(float)), labels


def generate_documents(
    document_count: int, term_count: int, topic_count: int, seed: int
) -> sparse.csr_array:
    """Return TF-IDF rows. Half of a document's words are from its topic, and half are common."""
    rng = np.random.default_rng(seed)
    ranks = rng.zipf(1.15, (document_count, _WORDS_PER_DOCUMENT)) % term_count
    topic_offsets = rng.integers(term_count, size=topic_count)
    offsets = topic_offsets[rng.integers(topic_count, size=document_count)]
    topic_words = slice(_WORDS_PER_DOCUMENT // 2, None)
    ranks[:, topic_words] = (ranks[:, topic_words] + offsets[:, None]) % term_count
    document_indices = np.repeat(np.arange(document_count), _WORDS_PER_DOCUMENT)
    term_indices = rng.permutation(term_count)[ranks].ravel()
    matrix = sparse.csr_array(
        (np.ones(ranks.size), (document_indices, term_indices)), (document_count, term_count)
    )
    matrix.data *= np.log(document_count / np.bincount(matrix.indices)[matrix.indices])
    return matrix


def compute_cost(
    rows, centers, metric: str = "squared", weights: np.ndarray | None = None
) -> float:
    """Return the cost over all rows in float64, independently of centroidal's code.

    `metric` is "squared" for the k-means cost, or the name of a SciPy metric.
    """
    centers = np.asarray(centers, float)
    if sparse.issparse(rows):
        assert metric == "cosine"
        row_norms = np.sqrt(rows.multiply(rows).sum(axis=1))
        products = rows @ (centers / np.linalg.norm(centers, axis=1)[:, None]).T
        return float((1 - products.max(axis=1) / row_norms).sum())
    return float(
        (compute_row_costs(rows, centers, metric) * (1 if weights is None else weights)).sum()
    )


def compute_row_costs(rows: np.ndarray, centers, metric: str = "squared") -> np.ndarray:
    """Return each dense row's cost to its nearest center."""
    centers = np.asarray(centers, float)
    row_costs = []
    batch_size = max(1, _COST_BATCH_PAIRS // len(centers))
    squared_norms = (centers**2).sum(axis=1)
    for start in range(0, len(rows), batch_size):
        batch = rows[start : start + batch_size].astype(float)
        if metric == "squared":
            scores = -2 * batch @ centers.T
            labels = np.add(scores, squared_norms, out=scores).argmin(axis=1)
            row_costs.append(((batch - centers[labels]) ** 2).sum(axis=1))
        else:
            row_costs.append(cdist(batch, centers, metric).min(axis=1))
    return np.concatenate(row_costs)


def add_cost(run: dict, rows, metric: str = "squared") -> dict:
    """Return `run` with the cost of its centers on `rows`."""
    return run | {"cost": compute_cost(rows, run["centers"], metric)}
