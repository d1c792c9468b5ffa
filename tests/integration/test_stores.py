"""The life cycle of an output directory on S3, on HDFS, and on S3 through Spark Connect."""

import pytest

from tests.integration.servers import SECRET_KEY
from tests.integration.stores import FEATURE_FLAGS, create_groups, get_expected_assignments

pytestmark = pytest.mark.parametrize("store", ["s3", "hdfs", "connect"], indirect=True)


def test_fit_rerun_predict_gate_promote_and_prune(store):
    first_input = store.write_groups("first", 0, 10, 20)
    secrets = "--conf", f"fs.s3a.secret.key={SECRET_KEY}", "--read-option", f"token={SECRET_KEY}"
    store.fit(first_input, *FEATURE_FLAGS, "--k", 3, "--run-id", "a", *secrets, report=True)
    assert store.read_assignments() == get_expected_assignments(0, 1, 2)
    directory = store.get_path("out")
    assert "runs/a/report.html" in (names := directory.list_files())
    assert not any(SECRET_KEY.encode() in (directory / name).read_bytes() for name in names)

    lines = [f"{row.id},{row.x}\n" for row in create_groups(store.spark, 20, 0, 10).collect()]
    store.get_path("second.csv").write_bytes("".join(["id,x\n", *lines]).encode())
    rerun = store.fit(f"{store.uri}/second.csv", "--run-id", "b").summary
    assert store.read_assignments() == get_expected_assignments(2, 0, 1)
    assert rerun["drift"]["migration"]["moved"] == 30

    predict = "predict", store.output, first_input, "--output", f"{store.uri}/scored"
    assert [cluster["size"] for cluster in store.run(*predict).summary["clusters"]] == [12, 10, 8]

    store.fit(first_input, "--run-id", "c", "--min-cluster-size", 9, status=3)
    assert store.read_latest() == "b"
    store.promote("c")
    assert store.read_assignments() == get_expected_assignments(0, 1, 2)
    store.fit(first_input, "--run-id", "d", "--keep", 2)
    assert store.get_statuses() == {"d": "published", "c": "promoted"}
    assert {name.split("/")[0] for name in store.get_path("out/runs").list_files()} == {"c", "d"}
    assert store.get_path("out/_attempts").list_files() == []


def test_delta_path_is_read_at_one_version_into_a_table(store):
    source = f"{store.uri}/customers"
    create_groups(store.spark, 50).write.save(source, "delta")
    create_groups(store.spark, 0, 10).write.save(source, "delta", "overwrite")
    table = f"delta.`{store.uri}/segments`"
    flags = *FEATURE_FLAGS, "--k", 2, "--output-table", table, "--run-id", "a"
    assert store.fit(source, *flags).summary["snapshot"] == {"format": "delta", "version": 1}
    rows = store.spark.sql(f"SELECT id, cluster FROM {table} WHERE run_id = 'a'").collect()
    assert sorted(map(tuple, rows)) == get_expected_assignments(0, 1)
    assert "is a delta table" in store.fit(f"{source}/*.parquet", status=2).err
