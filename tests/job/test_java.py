"""The Java version check and the class data sharing archive."""

import os

import pytest

from centroidal.errors import InputError
from centroidal.job import java


@pytest.fixture
def install_java(tmp_path, monkeypatch):
    def install_java(version_output):
        program = tmp_path / "bin/java"
        program.parent.mkdir()
        program.write_text(f"#!/bin/sh\necho '{version_output}' >&2\n")
        program.chmod(0o755)

    monkeypatch.setenv("JAVA_HOME", str(tmp_path))
    return install_java


def test_missing_java_is_rejected(install_java):
    with pytest.raises(InputError, match=r"has no bin/java\. Install Java 17"):
        java.check_java("4.3.0")


@pytest.mark.parametrize(("version", "major"), [("1.8.0_392", 8), ("11.0.2", 11)])
def test_java_below_17_is_rejected(install_java, version, major):
    install_java(f'openjdk version "{version}"')
    with pytest.raises(InputError, match=f"needs Java 17 or later, .* is Java {major}"):
        java.check_java("4.3.0")


def test_java_25_requires_spark_4_2(install_java):
    install_java('openjdk version "25.0.3" 2026-04-21 LTS')
    assert "25.0.3" in java.check_java("4.3.0")
    with pytest.raises(InputError, match=r"needs Java 17 or 21, .* is Java 25"):
        java.check_java("4.0.6")


def test_class_archive_is_written_once_and_used_when_complete(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("CENTROIDAL_NO_JVM_CACHE", raising=False)
    (tmp_path / "jars").mkdir()

    def get_options():
        return java.get_class_archive_options("mixed mode, sharing", tmp_path, may_write=True)

    write_options = get_options()
    [archive] = (tmp_path / "centroidal").iterdir()
    assert write_options == [f"-XX:ArchiveClassesAtExit={archive}"]
    archive.write_bytes(b"\0\0\0\0 no header yet")
    assert get_options() == []
    os.utime(archive, (0, 0))
    assert get_options() == write_options
    archive.write_bytes(b"header")
    assert get_options() == [f"-XX:SharedArchiveFile={archive}"]


def test_unusable_cache_directory_disables_class_archive(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    (tmp_path / "jars").mkdir()
    assert java.get_class_archive_options("sharing", tmp_path, may_write=True) == []
