"""Run the benchmarks and print the results as a Markdown table."""

import os
import secrets
import sys
import tempfile
from pathlib import Path

import click

from benchmarks import (
    commands,
    constraints,
    features,
    large_k,
    quality,
    routes,
    scale,
    scaling_model,
    serving,
    speed,
    transform,
)
from benchmarks.harness import BenchmarkConfig, ResultRow

GROUPS = {
    "cluster": routes.benchmark_routes,
    "scaling_model": scaling_model.benchmark_scaling_model,
    "transform": transform.benchmark_transform,
    "mixtures": speed.benchmark_mixtures,
    "lloyd": speed.benchmark_lloyd_passes,
    "medoids": speed.benchmark_medoids,
    "embeddings": large_k.benchmark_embeddings,
    "medoid_growth": large_k.benchmark_medoid_growth,
    "limit": large_k.benchmark_limit,
    "documents": speed.benchmark_documents,
    "quality": quality.benchmark_quality,
    "growth": scale.benchmark_growth,
    "small_csv": commands.benchmark_small_csv,
    "large_csv": commands.benchmark_large_csv,
    "sweep": scale.benchmark_sweep,
    "warm_start": scale.benchmark_warm_start,
    "memory": scale.benchmark_memory,
    "awkward": speed.benchmark_non_gaussian_data,
    "features": features.benchmark_features,
    "constraints": constraints.benchmark_constraints,
    "constrained_peer": constraints.benchmark_constrained_peer,
    "groups": serving.benchmark_groups,
    "predictor": serving.benchmark_predictor,
}
HEADER = ResultRow("Measure", "centroidal", "Peer", "Result")


@click.command(epilog="\n\n".join(f"{name}: {group.__doc__}" for name, group in GROUPS.items()))
@click.argument("group_names", nargs=-1, type=click.Choice(list(GROUPS)), metavar="[GROUP]...")
@click.option("--seed", type=int, help="Seed of the generated data. Random by default.")
@click.option("--repeats", default=3, show_default=True, help="Runs per measurement.")
@click.option(
    "--data",
    "data_directory",
    envvar="CENTROIDAL_DATA",
    type=click.Path(exists=True, path_type=Path),
    help="Directory of the public datasets.",
)
def main(
    group_names: tuple[str, ...], seed: int | None, repeats: int, data_directory: Path | None
) -> None:
    """Run the named benchmark groups, or all of them."""
    os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    # Activate this environment: spark-submit looks up both Spark and Python on the PATH.
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    if seed is None:
        seed = secrets.randbelow(10_000)
    click.echo(f"Data seed {seed}\n")
    _print_row(HEADER)
    _print_row(ResultRow(*["---"] * len(HEADER)))
    for name in group_names or GROUPS:
        with tempfile.TemporaryDirectory(prefix="centroidal-benchmark-") as work_directory:
            config = BenchmarkConfig(Path(work_directory), seed, repeats, data_directory)
            for row in GROUPS[name](config):
                _print_row(row)


def _print_row(row: ResultRow) -> None:
    click.echo(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
