"""Fetches the jars and programs of the integration tests into build/integration, once.

`python -m tests.integration.components` fetches all of them. It needs mvn and micromamba.
With arguments, it runs them as a command on the Spark and Java versions that Iceberg supports.
"""

import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from tests.processes import ROOT, SPARK_HOME

CACHE_DIRECTORY = Path(os.environ.get("CENTROIDAL_COMPONENTS", ROOT / "build/integration"))
POM = Path(__file__).with_name("pom.xml")
SEAWEEDFS = "seaweedfs=4.18"
ICEBERG_PYSPARK = "pyspark==4.1.4"  # the newest Spark for which Iceberg has a runtime


def resolve_jars(profile):
    """Return the jars of a profile in pom.xml, except the libraries that Spark already has."""
    digest = hashlib.sha256(POM.read_bytes()).hexdigest()[:12]
    classpath_file = CACHE_DIRECTORY / f"{profile}-{digest}.classpath"
    with _lock(profile):
        if not (classpath_file.exists() and all(map(Path.exists, _read_jars(classpath_file)))):
            goal = ["dependency:build-classpath", f"-Dmdep.outputFile={classpath_file}"]
            _run("mvn", "--batch-mode", "--quiet", "--file", POM, f"-P{profile}", *goal)
    spark_libraries = {_get_library_name(jar) for jar in (SPARK_HOME / "jars").glob("*.jar")}
    return [
        jar for jar in _read_jars(classpath_file) if _get_library_name(jar) not in spark_libraries
    ]


def get_classpath(*profiles):
    """Return the jars of `profiles` as a value for spark.driver.extraClassPath."""
    return os.pathsep.join(str(jar) for profile in profiles for jar in resolve_jars(profile))


def install_seaweedfs():
    """Return the path of the `weed` program, from conda-forge."""
    prefix = CACHE_DIRECTORY / SEAWEEDFS.replace("=", "-")
    with _lock("seaweedfs"):
        if not (prefix / "bin/weed").exists():
            _run("micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", SEAWEEDFS)
    return prefix / "bin/weed"


def install_iceberg_pyspark():
    """Return a directory for PYTHONPATH that holds only ICEBERG_PYSPARK."""
    directory = CACHE_DIRECTORY / ICEBERG_PYSPARK.replace("==", "-")
    with _lock("pyspark"):
        if not (directory / "installed").exists():
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
            _run(*pip, "--upgrade", "--target", directory, ICEBERG_PYSPARK)
            (directory / "installed").touch()
    return directory


def find_java_17():
    """Return the home of Java 17, which Hadoop's servers and Spark 4.1 need."""
    homes = [os.environ.get("JAVA_17_HOME"), *Path("/usr/lib/jvm").glob("java-17-*")]
    if not any(homes):
        raise RuntimeError("The integration tests need a JDK 17. Install it, or set JAVA_17_HOME.")
    return Path(next(filter(None, homes)))


def _read_jars(classpath_file):
    return [Path(name) for name in classpath_file.read_text().split(os.pathsep)]


def _get_library_name(jar):
    return re.split(r"-\d+\.", jar.name)[0]


def _run(program, *arguments):
    if shutil.which(program) is None:
        raise RuntimeError(f"The integration tests need {program} on PATH.")
    subprocess.run([program, *map(str, arguments)], check=True, stdin=subprocess.DEVNULL)


@contextmanager
def _lock(name):
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with (CACHE_DIRECTORY / f"{name}.lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def main(command):
    if command:
        paths = filter(None, [str(install_iceberg_pyspark()), os.environ.get("PYTHONPATH")])
        overrides = {"PYTHONPATH": os.pathsep.join(paths), "JAVA_HOME": str(find_java_17())}
        os.execvpe(command[0], command, os.environ | overrides)
    with ThreadPoolExecutor() as pool:
        installations = [pool.submit(install_seaweedfs), pool.submit(install_iceberg_pyspark)]
        for profile in re.findall(r"<profile>\s*<id>(\w+)", POM.read_text()):
            resolve_jars(profile)
        for installation in installations:
            installation.result()


if __name__ == "__main__":
    main(sys.argv[1:])
