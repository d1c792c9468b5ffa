"""The kernel cache, used by new processes from a copy of the package."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import centroidal
from tests.processes import create_environment, run_process

CALLER = """
from centroidal.kernels.callee import get_offset
from centroidal.kernels.runtime import compile_kernel
@compile_kernel
def add_offset(value):
    return value + get_offset()
"""
CALLEE = """
from centroidal.kernels.runtime import compile_kernel
@compile_kernel
def get_offset():
    return {}
"""
PROGRAM = """
from centroidal.kernels.caller import add_offset
print([add_offset(100), len(add_offset.stats.cache_hits)])
"""


@pytest.fixture
def package(tmp_path):
    directory = tmp_path / "site/centroidal"
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(centroidal.__file__).parent, directory, ignore=ignored)
    (directory / "kernels/caller.py").write_text(CALLER)
    (directory / "kernels/callee.py").write_text(CALLEE.format(1))
    return directory


@pytest.fixture
def run_kernel(package, tmp_path):
    """Return a function that returns the kernel's result and the number of cache hits."""

    def run(python_path=package.parent, setup=""):
        variables = create_environment(PYTHONPATH=python_path, NUMBA_CACHE_DIR=tmp_path / "cache")
        output, _ = run_process(
            sys.executable, "-B", "-c", setup + PROGRAM, cwd=tmp_path, env=variables
        )
        return json.loads(output)

    return run


def test_change_in_called_module_invalidates_caller(package, run_kernel):
    assert run_kernel() == [101, 0]
    (package / "kernels/callee.py").write_text(CALLEE.format(2))
    assert run_kernel() == [102, 0]
    (package / "kernels/callee.py").write_text(CALLEE.format(1))
    assert run_kernel() == [101, 1]


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_truncated_file_is_a_cache_miss_and_is_replaced(run_kernel, tmp_path, pattern):
    run_kernel()
    paths = list((tmp_path / "cache").rglob(pattern))
    assert paths
    for path in paths:
        path.write_bytes(path.read_bytes()[:40])
    assert run_kernel() == [101, 0]
    assert run_kernel() == [101, 1]


def test_write_failure_is_a_cache_miss(run_kernel):
    limit_file_size = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (16, 16))"
    assert run_kernel(setup=limit_file_size) == [101, 0]


def test_zipped_package_uses_numba_cache_dir(package, run_kernel, tmp_path):
    archive = shutil.make_archive(tmp_path / "centroidal", "zip", package.parent)
    assert run_kernel(archive) == [101, 0]
    assert list((tmp_path / "cache").rglob("caller.add_offset*.nbi"))
    assert run_kernel(archive) == [101, 1]
