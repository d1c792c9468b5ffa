"""The `centroidal` command and its subcommands.

pyspark, numpy and rich are imported only after the arguments are validated, so that `--help` and
usage errors return immediately.
"""

import io
import os
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import click

from centroidal import __version__
from centroidal.job.cli.console import log_to_console, print_error
from centroidal.job.cli.exit_status import EXIT_GATE_FAILED, describe_error
from centroidal.job.cli.options import (
    GroupedHelpCommand,
    create_fit_params,
    create_predict_params,
    create_promote_params,
    create_runs_params,
)
from centroidal.job.cli.signals import stop_on_signals
from centroidal.job.config import (
    ExportRequest,
    FitRequest,
    Flags,
    PredictRequest,
    PromoteRequest,
    RunsRequest,
)
from centroidal.job.redaction import SecretRedactor

_CREDENTIAL_PREFIXES = ("AWS_SECRET", "AWS_SESSION", "AZURE_", "SPARK_CONNECT_")  # of variables

type Request = FitRequest | PredictRequest | RunsRequest | PromoteRequest


@dataclass(frozen=True)
class Job:
    """A parsed command that needs Spark."""

    module_name: str  # defines `run_job(spark, request)`; imported while the JVM starts
    request: Request
    conf: dict[str, str]
    print_json: bool
    verbose: bool

    @classmethod
    def from_flags(cls, module_name: str, request: Request, flags: Flags) -> Job:
        """Combine `request` with the flags that configure the process."""
        urls = {f"spark.{name}": flags[name] for name in ("master", "remote") if flags[name]}
        return cls(module_name, request, flags["conf"] | urls, flags["json"], flags["verbose"])


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__)
def root_command() -> None:
    """k-means and k-medoids on Apache Spark.

    \b
    Example:
      centroidal fit customers.csv --k 5 --output segments
      centroidal predict segments new-customers.csv --output scored

    Exit status: 0 success; 2 invalid usage, configuration or input; 3 a quality gate failed; 1 any
    other error.
    """


@root_command.command(cls=GroupedHelpCommand, params=create_fit_params())
def fit(**flags: Any) -> Job:
    """Cluster the rows of INPUT and publish a run.

    INPUT is a file, directory, glob or URI of Parquet, ORC, JSON Lines or delimited text, a
    Delta or Iceberg table's path, or table:NAME. If --output already has a published run, the fit
    reuses its feature columns and cluster ids.

    \b
    Example:
      centroidal fit customers.csv --k 5 --id-col customer_id --output segments
    """
    return Job.from_flags("centroidal.job.fit", FitRequest.from_flags(flags), flags)


@root_command.command(cls=GroupedHelpCommand, params=create_predict_params())
def predict(**flags: Any) -> Job:
    """Label the rows of INPUT with a saved model.

    MODEL is a model directory, a run directory, or the --output directory of a fit.

    \b
    Example:
      centroidal predict segments new-customers.csv --output scored
    """
    return Job.from_flags("centroidal.job.predict", PredictRequest.from_flags(flags), flags)


@root_command.command(cls=GroupedHelpCommand, params=create_runs_params())
def runs(**flags: Any) -> Job:
    """List the runs in DIR, newest first.

    DIR is the --output directory of `fit` or `predict`.
    """
    return Job.from_flags("centroidal.job.run_listing", RunsRequest.from_flags(flags), flags)


@root_command.command(cls=GroupedHelpCommand, params=create_promote_params())
def promote(**flags: Any) -> Job:
    """Publish a rejected run, or roll back to an earlier one.

    Points LATEST and the view at RUN_ID, and writes its rows to the output table. A rollback also
    deletes from that table the rows of the runs that were published since.

    \b
    Example:
      centroidal promote segments 2027-02-01
    """
    return Job.from_flags("centroidal.job.promote", PromoteRequest.from_flags(flags), flags)


@root_command.command()
@click.argument("model")
@click.option(
    "--sql", required=True, type=click.Choice(["spark", "duckdb", "postgres"]), help="SQL dialect."
)
def export(**flags: Any) -> None:
    """Print one SQL expression for the cluster that MODEL gives a row.

    MODEL is a model directory, a run directory, or the --output directory of a fit. It is read
    without Spark, from a local path or an object store.

    \b
    Example:
      centroidal export segments --sql postgres
    """
    request = ExportRequest.from_flags(flags)
    from centroidal.serving.predictor import load_predictor

    expression = load_predictor(request.model_path).toSql(request.dialect)
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale may be unable to encode a name
        sys.stdout.reconfigure(encoding="utf-8")
    print(expression)


@root_command.command(context_settings={"ignore_unknown_options": True})
@click.option(
    "--output",
    default="centroidal-demo",
    show_default=True,
    metavar="DIR",
    help="Local directory for the example data and the run.",
)
@click.argument("flags", nargs=-1, type=click.UNPROCESSED)
@click.pass_context
def demo(ctx: click.Context, output: str, flags: Sequence[str]) -> Any:
    """Generate example customer data and cluster it. FLAGS are passed to `fit`."""
    from centroidal.job.cli.demo import prepare_demo

    with fit.make_context("fit", [*prepare_demo(output), *flags], parent=ctx.parent) as context:
        return fit.invoke(context)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. `arguments` defaults to `sys.argv[1:]`."""
    # The tests cover every PySpark call that the commands make on pandas 3.
    warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas", FutureWarning)
    redactor = SecretRedactor()
    job = None
    try:
        job = root_command.main(arguments, "centroidal", standalone_mode=False)
        return _execute_job(job, redactor) if isinstance(job, Job) else int(job or 0)
    except (Exception, KeyboardInterrupt) as error:
        exit_status, message = describe_error(error, verbose=isinstance(job, Job) and job.verbose)
        print_error(redactor.redact(message))
        return exit_status


def _execute_job(job: Job, redactor: SecretRedactor) -> int:
    from centroidal.job.cli.session import open_spark_session
    from centroidal.spark.session import is_connect

    request = job.request
    redactor.register_secrets(job.conf)
    if isinstance(request, FitRequest | PredictRequest):
        redactor.register_secrets(request.source.read_options["options"])
        path = request.source.path
        table = request.destination.output_table
        # A name with a slash is delta.`PATH`.
        uses_catalog = path.startswith("table:") or (table is not None and "/" not in table)
    else:
        path = f"{request.output_directory}/LATEST"  # as small as everything that they read
        uses_catalog = isinstance(request, PromoteRequest)
    with (
        stop_on_signals(),
        log_to_console(redactor, job.verbose),
        open_spark_session(job.conf, path, job.module_name, job.verbose, uses_catalog) as spark,
    ):
        redactor.register_secrets(
            {key: os.environ[key] for key in os.environ if key.startswith(_CREDENTIAL_PREFIXES)}
        )
        if not is_connect(spark):
            redactor.register_secrets(dict(spark.sparkContext.getConf().getAll()))
        result = import_module(job.module_name).run_job(spark, request)
        is_job = isinstance(request, FitRequest | PredictRequest)
        is_rejected = is_job and result.read_state().status == "rejected"
    # Imported last: it loads pyspark.ml, which would delay the start of the JVM.
    from centroidal.job.cli.results import print_result, print_runs

    if is_job:
        print_result(result, job.print_json, redactor)
    else:
        print_runs(result, job.print_json)
    sys.stdout.flush()
    return EXIT_GATE_FAILED if is_rejected else 0
