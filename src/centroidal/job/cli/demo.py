"""Example data for `centroidal demo`."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from centroidal.errors import InputError

_ROW_COUNT = 200_000
_SAMPLE_SIZE = 20_000  # a tenth of the rows, so the passes run on Spark
_FEATURES = ("age", "income", "visits", "basket")
# Per segment: its fraction of the customers, then the median of each feature.
_SEGMENTS = (
    (0.30, 24, 26_000, 30, 18),
    (0.25, 39, 64_000, 48, 85),
    (0.18, 69, 34_000, 64, 30),
    (0.15, 33, 92_000, 12, 45),
    (0.12, 55, 128_000, 20, 150),
)
_LOG_STANDARD_DEVIATION = 0.13


def prepare_demo(output_directory: str) -> list[str]:
    """Write the example data to `output_directory`, and return the arguments for `fit`."""
    if "://" in output_directory:
        raise InputError("The demo requires a local directory as --output, not a URI.")
    rng = np.random.default_rng(0)
    segments = np.array(_SEGMENTS)
    medians = segments[rng.choice(len(segments), _ROW_COUNT, p=segments[:, 0]), 1:]
    values = (medians * rng.lognormal(0, _LOG_STANDARD_DEVIATION, medians.shape)).round(2)
    columns = {
        "customer_id": np.arange(1, _ROW_COUNT + 1),
        **dict(zip(_FEATURES, values.T, strict=True)),
    }
    data_path = Path(output_directory, "demo-customers.parquet")
    data_path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), data_path)
    flags = f"--k {len(_SEGMENTS)} --scaling standard --sample-size {_SAMPLE_SIZE}"
    return [str(data_path), "--output", output_directory, *flags.split()]
