"""The flags of the commands, by help topic. Their names are also the config file's keys."""

from collections.abc import Sequence
from enum import Enum
from functools import partial
from typing import Any

import click

from centroidal.io.output_formats import OUTPUT_FORMATS
from centroidal.job.cli.config_file import load_config
from centroidal.job.cli.param_types import KType, StringListType
from centroidal.job.config import COLUMN_DEFAULTS, NEIGHBORS_COLUMN, OUTLIER_COLUMN
from centroidal.settings import SETTINGS, SIZE_LIMIT_FIELDS, Setting


class Topic(Enum):
    """The sections of `--help`, in order."""

    MODEL = "Model"
    CONSTRAINTS = "Size limits, fixed centers and outliers"
    COLUMNS = "Columns"
    OUTPUT = "Output"
    INPUT = "Input"
    MISSING_VALUES = "Missing values"
    INITIALIZATION = "Initialization and reruns"
    TRAINING = "Training"
    GATES = "Quality gates (a run that fails one exits with status 3 and is not published)"
    PROCESS = "Configuration and Spark"


# A setting that is not listed belongs to Topic.TRAINING.
_SETTING_TOPICS = {
    **dict.fromkeys(("k", "distance_measure", "scaling"), Topic.MODEL),
    **dict.fromkeys(("categorical_cols", "weight_col", "id_col", "group_col"), Topic.COLUMNS),
    **dict.fromkeys(("num_neighbors", "neighbors_col"), Topic.OUTPUT),
    **dict.fromkeys(("prediction_col", "distance_col", "outlier_col"), Topic.OUTPUT),
    **dict.fromkeys(
        (*SIZE_LIMIT_FIELDS, "fixed_centers", "trim", "contamination"), Topic.CONSTRAINTS
    ),
    **dict.fromkeys(("missing", "max_skipped", "null_values"), Topic.MISSING_VALUES),
    **dict.fromkeys(("init_mode", "initial_centers", "initial_model"), Topic.INITIALIZATION),
}
_DISPLAYED_DEFAULTS = {
    **COLUMN_DEFAULTS,
    "k": "from --init-centers, --warm-start or the latest run",
    "balanced": "off",
    "num_neighbors": None,
    "neighbors_col": f"{NEIGHBORS_COLUMN}, with --neighbors",
    "outlier_col": f"{OUTLIER_COLUMN}, with --trim or --contamination",
}
_METAVARS = {
    "initial_centers": "FILE",
    "initial_model": "PATH",
    "fixed_centers": "FILE",
    "num_neighbors": "N",
}
_PREDICT_SETTINGS = (
    "prediction_col",
    "distance_col",
    "outlier_col",
    "num_neighbors",
    "neighbors_col",
    "missing",
    "null_values",
)


class TopicOption(click.Option):
    """An option that `--help` lists under `topic`."""

    def __init__(self, topic: Topic, declarations: Sequence[str], **attributes: Any) -> None:
        super().__init__(declarations, **attributes)
        self.topic = topic


class GroupedHelpCommand(click.Command):
    """A command whose `--help` has one section per topic."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        records: dict[Topic, list[tuple[str, str]]] = {topic: [] for topic in Topic}
        for param in self.get_params(ctx):
            if isinstance(param, click.Option) and (record := param.get_help_record(ctx)):
                topic = param.topic if isinstance(param, TopicOption) else Topic.PROCESS
                records[topic].append(record)
        for topic, topic_records in records.items():
            if topic_records:
                with formatter.section(topic.value):
                    formatter.write_dl(topic_records)


def create_fit_params() -> list[click.Parameter]:
    """Return the arguments and options of `centroidal fit`."""
    return [
        click.Argument(["input"]),
        _create_option(
            Topic.MODEL,
            "--algorithm",
            "k-means, or k-medoids by CLARA.  [default: kmeans]",
            type=click.Choice(["kmeans", "kmedoids"]),
        ),
        _create_option(
            Topic.COLUMNS,
            "--features",
            "Feature columns, by name, position or range (2-14).  [default: the numeric columns]",
            type=StringListType(),
        ),
        _create_option(
            Topic.COLUMNS,
            "--exclude",
            "Columns to exclude from the features.",
            type=StringListType(),
        ),
        *_create_output_options(),
        *(_create_setting_option(setting, True) for setting in SETTINGS.values() if setting.flag),
        _create_option(
            Topic.COLUMNS,
            "--label-col",
            "Column of known classes to score the clusters against. It is never a feature.",
        ),
        _create_option(
            Topic.OUTPUT, "--report/--no-report", "Write report.html.  [default: on]", default=True
        ),
        _create_option(
            Topic.INITIALIZATION,
            "--fresh",
            "Ignore the latest run in --output, and number the clusters from 0.",
            is_flag=True,
        ),
        _create_option(
            Topic.GATES,
            "--max-reassigned",
            "Maximum fraction of the rows that the previous and the new model label differently.",
            type=click.FLOAT,
            metavar="FRACTION",
        ),
        _create_option(
            Topic.GATES,
            "--min-cluster-size",
            "Minimum number of rows in each cluster.",
            type=click.IntRange(1),
            metavar="ROWS",
        ),
        *_create_input_options(),
        *_create_process_options(),
    ]


def create_predict_params() -> list[click.Parameter]:
    """Return the arguments and options of `centroidal predict`."""
    return [
        click.Argument(["model"]),
        click.Argument(["input"]),
        *_create_output_options(),
        *(_create_setting_option(SETTINGS[field], False) for field in _PREDICT_SETTINGS),
        _create_option(
            Topic.GATES,
            "--max-cost-ratio",
            "Maximum mean cost per row, as a multiple of the mean training cost.",
            type=click.FLOAT,
            metavar="RATIO",
        ),
        *_create_input_options(),
        *_create_process_options(),
    ]


def create_runs_params() -> list[click.Parameter]:
    """Return the arguments and options of `centroidal runs`."""
    return [click.Argument(["directory"], metavar="DIR"), *_create_process_options(is_job=False)]


def create_promote_params() -> list[click.Parameter]:
    """Return the arguments and options of `centroidal promote`."""
    option = partial(_create_option, Topic.OUTPUT, metavar="NAME")
    return [
        click.Argument(["directory"], metavar="DIR"),
        click.Argument(["run"], metavar="RUN_ID"),
        option("--output-table", "Table to write the run to.  [default: that of the runs]"),
        option("--view", "View to point at the run.  [default: that of the runs]"),
        *_create_process_options(is_job=False),
    ]


def _create_output_options() -> list[click.Parameter]:
    option = partial(_create_option, Topic.OUTPUT)
    return [
        option("--output", "Directory that stores the runs.", required=True, metavar="DIR"),
        option(
            "--output-format",
            "File format of the assignments.",
            type=click.Choice(list(OUTPUT_FORMATS)),
            default="parquet",
        ),
        option(
            "--escape-formulas/--no-escape-formulas",
            "Prefix spreadsheet formulas in CSV output with an apostrophe.  [default: on]",
            default=True,
        ),
        option("--run-id", "Run name. A retry does not repeat a complete run.", metavar="ID"),
        option("--force", "Write a new run even if --run-id is already complete.", is_flag=True),
        option("--latest/--no-latest", "Point LATEST at this run.  [default: on]", default=True),
        option("--keep", "Delete all but the N newest runs.", type=click.IntRange(1), metavar="N"),
        option(
            "--output-table",
            "Delta or Iceberg table that gets a partition for each run that passes its gates.",
            metavar="NAME",
        ),
        option("--view", "Catalog view to point at the new assignments.", metavar="NAME"),
    ]


def _create_input_options() -> list[click.Parameter]:
    option = partial(_create_option, Topic.INPUT)
    return [
        option("--where", "Spark SQL condition that selects the input rows.", metavar="SQL"),
        option("--format", "Input format, such as parquet, orc, json or csv.  [default: detected]"),
        option("--sep", "Field delimiter of delimited text.  [default: detected]"),
        option(
            "--header/--no-header",
            "Whether delimited text has a header row.  [default: detected]",
            default=None,
        ),
        option("--encoding", "Character encoding of text input.  [default: detected]"),
        option(
            "--decimal",
            "Decimal separator of text input.  [default: detected]",
            type=click.Choice([".", ","]),
        ),
        option("--sheet", "Sheet of an xlsx workbook.  [default: the first]", metavar="NAME"),
        option(
            "--date-format",
            "Date format of text input: a pattern (%d/%m/%Y, dd/MM/yyyy), or dmy, mdy or ymd.",
            metavar="FORMAT",
        ),
        _create_pair_option(Topic.INPUT, "--read-option", "Option for Spark's reader.", "options"),
    ]


def _create_process_options(is_job: bool = True) -> list[click.Parameter]:
    option = partial(_create_option, Topic.PROCESS)
    return [
        option(
            "--config",
            "TOML file whose keys are the names of these flags. Flags take precedence."
            if is_job
            else "TOML file of a job, whose keys for these flags apply. Flags take precedence.",
            metavar="FILE",
            is_eager=True,
            expose_value=False,
            callback=partial(_apply_config, is_job),
        ),
        _create_pair_option(
            Topic.PROCESS, "--var", "Replace {K} with V in paths, --run-id and --where."
        ),
        option("--master", "Spark master URL.  [default: all local cores]", metavar="URL"),
        option("--remote", "Spark Connect server, such as sc://host:15002.", metavar="URL"),
        _create_pair_option(
            Topic.PROCESS, "--conf", "Spark property. Those of spark-submit take precedence."
        ),
        option(
            "--json",
            f"Print {'summary.json' if is_job else 'JSON'} instead of the table.",
            is_flag=True,
        ),
        option("--verbose", "Show Spark's warnings and full tracebacks.", is_flag=True),
    ]


def _create_option(
    topic: Topic, flag: str, help_text: str, param_name: str = "", **attributes: Any
) -> TopicOption:
    declarations = [flag, param_name] if param_name else [flag]
    show_default = isinstance(attributes.get("default"), str)
    return TopicOption(topic, declarations, help=help_text, show_default=show_default, **attributes)


def _create_setting_option(setting: Setting, show_default: bool) -> TopicOption:
    """The option has no click default, so that a rerun can identify the explicit settings."""
    assert setting.flag is not None
    param_types: dict[type, Any] = {int: click.INT, float: click.FLOAT, list: StringListType()}
    param_type = (
        click.Choice(setting.choices) if setting.choices else param_types.get(setting.value_type)
    )
    default = _DISPLAYED_DEFAULTS.get(setting.field, setting.default) if show_default else None
    negation = f"/--no-{setting.flag.removeprefix('--')}" if setting.value_type is bool else ""
    return _create_option(
        _SETTING_TOPICS.get(setting.field, Topic.TRAINING),
        setting.flag + negation,
        setting.help if default is None else f"{setting.help}  [default: {default}]",
        setting.field,
        type=KType() if setting.field == "k" else param_type,
        metavar=_METAVARS.get(setting.field),
        default=None,
    )


def _create_pair_option(
    topic: Topic, flag: str, help_text: str, param_name: str = ""
) -> TopicOption:
    attributes = {"multiple": True, "metavar": "K=V", "callback": _merge_pairs}
    return _create_option(topic, flag, f"{help_text} Repeatable.", param_name, **attributes)


def _merge_pairs(ctx: click.Context, param: click.Parameter, values: Sequence[str]) -> Any:
    """Parse KEY=VALUE strings. Flags override the config file key by key."""
    pairs = {}
    for pair in [*(ctx.default_map or {}).get(str(param.name), []), *values]:
        key, separator, value = pair.partition("=")
        if not (separator and key.strip()):
            raise click.BadParameter("expected KEY=VALUE.")  # omits the value: it may be a secret
        pairs[key.strip()] = value
    return pairs


def _apply_config(
    is_job: bool, ctx: click.Context, param: click.Parameter, path: str | None
) -> None:
    if path is not None:
        ignored_params = [] if is_job else [*create_fit_params(), *create_predict_params()]
        ctx.default_map = load_config(path, ctx.command, ignored_params)
