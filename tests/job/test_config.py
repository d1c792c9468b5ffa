"""Flags, config files, variables and `--help`."""

import subprocess
import sys

import pytest

from centroidal.errors import InputError
from centroidal.job.cli.commands import root_command
from centroidal.job.variables import substitute_sql_variables, substitute_variables
from centroidal.settings import SETTINGS

CONFIG = """\
input = "in/{date}/größe.csv"
output = "out"
k = 3
max-iter = 7
features = ["a", "b c"]
null-values = [-999, "n,a"]
no-latest = true
header = false
run-id = "night-{date}"
var = { date = 2027-01-01 }

[conf]
spark.sql.ansi.enabled = false
"spark.driver.memory" = "2g"
"""


def parse_fit_arguments(*arguments):
    return root_command.main(["fit", *map(str, arguments)], standalone_mode=False)


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "job.toml"
    path.write_text(CONFIG, encoding="utf-8")
    return path


def test_config_file_sets_every_flag_type(config):
    job = parse_fit_arguments("--config", config)
    request = job.request
    assert request.source.path == "in/2027-01-01/größe.csv"
    assert request.source.read_options == {"header": False, "options": {}}
    assert request.settings == {"k": 3, "max_iter": 7, "null_values": ["-999", "n,a"]}
    assert request.features == "a,b c"
    assert (request.destination.run_id, request.destination.update_latest) == (
        "night-2027-01-01",
        False,
    )
    assert job.conf == {"spark.sql.ansi.enabled": "false", "spark.driver.memory": "2g"}


def test_flags_override_config_file_per_key(config):
    flags = "other.csv --k 4 --latest --var date=x --conf spark.driver.memory=3g --master local"
    job = parse_fit_arguments(*flags.split(), "--config", config)
    assert job.request.source.path == "other.csv"
    assert job.request.settings["k"] == 4
    assert (job.request.destination.run_id, job.request.destination.update_latest) == (
        "night-x",
        True,
    )
    assert job.conf == {
        "spark.sql.ansi.enabled": "false",
        "spark.driver.memory": "3g",
        "spark.master": "local",
    }


def test_config_file_accepts_bom_and_crlf(config):
    expected = parse_fit_arguments("--config", config)
    config.write_bytes(CONFIG.replace("\n", "\r\n").replace("max-i", "max_i").encode("utf-8-sig"))
    assert parse_fit_arguments("--config", config) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"max-itr = 3", "unknown key 'max-itr'. Did you mean 'max-iter'?"),
        (b"[job]\nk = 3", "unknown table [job]"),
        (b"max-iter = 2.5", "job.toml: max-iter: '2.5' is not a valid integer"),
        (b"seed = true", "seed: 'true' is not a valid integer"),
        (b"fresh = 'no'", "must be true or false"),
        (b"output = ['a', 'b']", "must be a single value"),
        (b"latest = true\nno-latest = true", "repeats an earlier key"),
        (b"scaling = standard", "not valid TOML: Invalid value (at line 1"),
        ("k = 3".encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_invalid_config_file_error_message(command, config, content, message):
    config.write_bytes(content)
    result = command("fit", "in.csv", "--output", "out", "--config", config)
    assert result.status == 2
    assert message in result.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--k 0", "at least 1"),
        ("--tol nan", "must be a number"),
        ("--max-reassigned nan", "--max-reassigned"),
        ("--scalling none", "--scaling"),
        ("--config missing.toml", "no config file missing.toml"),
        ("--conf hunter2", "KEY=VALUE"),
        ("--run-id ../other", "not a valid directory name"),
        ("--run-id {date}", "--var date=VALUE"),
        ("--output=", "--output is empty"),
        ("--fresh --warm-start model", "cannot be combined"),
        ("--view v --output-format csv", "parquet or orc"),
    ],
)
def test_usage_error_exits_with_status_2(command, flags, message):
    result = command("fit", "in.csv", "--output", "out", *flags.split())
    assert (result.status, result.out) == (2, "")
    assert message in result.err
    assert "Traceback" not in result.err
    assert "hunter2" not in result.err


def test_help_lists_every_setting_flag(command):
    result = command("fit", "--help")
    assert result.status == 0
    assert all(f"  {setting.flag} " in result.out for setting in SETTINGS.values() if setting.flag)


@pytest.mark.parametrize("name", ["fit", "predict"])
def test_help_has_example_and_groups_flags_by_topic(command, name):
    help_text = command(name, "--help").out
    assert f"Example:\n    centroidal {name} " in help_text
    sections = {section.split()[0]: section for section in help_text.split("\n\n")}
    assert "  --run-id " in sections["Output:"]
    assert "  --sep " in sections["Input:"]
    assert "  --max-" in sections["Quality"]


def test_help_and_usage_errors_skip_heavy_imports():
    script = (
        "import sys; from centroidal.job.cli import main; main(['fit', '-h']); main(['fit']);"
        "sys.exit(len({'pyspark', 'numpy', 'rich'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0


def test_only_identifier_placeholders_are_substituted():
    assert (
        substitute_variables(r"{a}/{x,y}/\d{3}\p{Alpha}", {"a": "{b}"})
        == r"{b}/{x,y}/\d{3}\p{Alpha}"
    )
    with pytest.raises(InputError, match="--var b=VALUE"):
        substitute_variables("{b}", {"a": "1"})


@pytest.mark.short
@pytest.mark.parametrize("template", ["{v}", "'{v}'", '"{v}"'])
def test_sql_variable_is_escaped_as_string_literal(spark, template):
    value = """x' or "1"='1 \\ ${env:HOME} --"""
    assert (
        spark.sql(f"select {substitute_sql_variables(template, {'v': value})}").first()[0] == value
    )
