"""The Java runtime: its version check, heap size and JVM options.

The Makefile runs this module before any dependency is installed, so it imports only the standard
library and `centroidal.errors`.
"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from centroidal.errors import InputError

_GIB = 2**30
_CGROUP_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_MAX_ARCHIVE_COUNT = 2
_ARCHIVE_WRITE_TIMEOUT_SECONDS = 300

# The C1 compiler only, and the serial garbage collector unless the user selects another.
SHORT_RUN_OPTIONS = ("-XX:TieredStopAtLevel=1", "-XX:+NeverActAsServerClassMachine")


def get_long_run_options() -> list[str]:
    """Cap the young generation: reading allocates heavily, and reuse avoids page faults."""
    return [f"-XX:MaxNewSize={128 * (os.cpu_count() or 1)}m"]


def check_java(spark_version: str) -> str:
    """Return the output of `java -version`. Raise InputError if Spark cannot run on that Java."""
    # The Hadoop client of Spark 4.0 and 4.1 calls Subject.getSubject, which Java 23 disabled.
    supports_java_25 = not spark_version.startswith(("4.0.", "4.1."))
    supported = "17, 21 or 25" if supports_java_25 else "17 or 21"
    remedy = f"Install Java {supported}, and put it on PATH or set JAVA_HOME."
    java_home = os.environ.get("JAVA_HOME")
    java = shutil.which("java", path=str(Path(java_home, "bin")) if java_home else None)
    if java is None:
        problem = (
            f"JAVA_HOME is {java_home}, which has no bin/java"
            if java_home
            else "there is none on PATH"
        )
        raise InputError(f"Spark needs Java, and {problem}. {remedy}")
    version_output = subprocess.run([java, "-version"], capture_output=True, text=True).stderr
    version = re.search(r'version "(?:1\.)?(\d+)', version_output)
    if version is None:
        raise InputError(f"Spark needs Java, and {java} does not run. {remedy}")
    major = int(version[1])
    if major < 17 or (major > 22 and not supports_java_25):
        required = "17 or later" if supports_java_25 else supported
        raise InputError(
            f"Spark {spark_version} needs Java {required}, and {java} is Java {major}. {remedy}"
        )
    return version_output


def compute_heap_size() -> str:
    """Return half of the machine's or container's memory. The Python processes need the rest."""
    if not hasattr(os, "sysconf"):
        return "2g"
    sizes = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    limits = [Path(name).read_text().strip() for name in _CGROUP_LIMIT_FILES if Path(name).exists()]
    sizes += [int(limit) for limit in limits if limit.isdigit()]
    # Above 31 GiB the JVM disables compressed object pointers.
    return f"{min(max(min(sizes) // 2, _GIB), 31 * _GIB) // 2**20}m"


def get_class_archive_options(version_output: str, spark_home: Path, may_write: bool) -> list[str]:
    """Return the JVM options that write or use a class data sharing archive of Spark's classes.

    The JVM writes the archive as it exits, header last, and ignores one that is incomplete or that
    was built from other jars.
    """
    if "sharing" not in version_output or os.environ.get("CENTROIDAL_NO_JVM_CACHE"):
        return []
    with suppress(OSError, RuntimeError):  # the home directory is missing or read-only
        cache_directory = Path(
            os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "centroidal"
        )
        installation = f"{version_output}{spark_home}{(spark_home / 'jars').stat().st_mtime}"
        archive = cache_directory / f"{hashlib.sha256(installation.encode()).hexdigest()[:16]}.jsa"
        if archive.exists():
            with archive.open("rb") as content:
                if any(content.read(4)):
                    return [f"-XX:SharedArchiveFile={archive}"]
            if time.time() - archive.stat().st_mtime < _ARCHIVE_WRITE_TIMEOUT_SECONDS:
                return []
        if may_write:
            _reserve_archive(archive)
            return [f"-XX:ArchiveClassesAtExit={archive}"]
    return []


def _reserve_archive(archive: Path) -> None:
    """Create an empty file, so that concurrent runs do not also write the archive."""
    archive.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    archive.touch()
    newest_first = sorted(archive.parent.glob("*.jsa"), key=lambda path: -path.stat().st_mtime)
    for old_archive in newest_first[_MAX_ARCHIVE_COUNT:]:
        old_archive.unlink()


if __name__ == "__main__":  # the Makefile's check, before anything is installed
    try:
        check_java(sys.argv[1])
    except InputError as error:
        sys.exit(str(error))
