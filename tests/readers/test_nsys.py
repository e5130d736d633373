import gzip
import shutil
import sqlite3
from pathlib import Path

import pytest
from pandas.testing import assert_frame_equal
from support import DATA, refused, run

import torchflops


def export(name, as_name=None):
    path = Path(as_name or f"{name}.sqlite")
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(gzip.decompress((DATA / "nsys" / f"{name}.sqlite.gz").read_bytes()))
    return path


def changed(path, *statements):
    with sqlite3.connect(path) as connection:
        for each in statements:
            connection.execute(each)
    connection.close()
    return path


def test_ranges_with_shapes_give_flops_steps_and_phases_and_no_more_than_they_know():
    report = torchflops.analyze(export("ranges"))
    launches = report.by("launch").query("step == 1")
    products = launches.query("category == 'matmul'")
    forward = 2 * 512 * 256 * 768 + 2 * 4 * 128 * 128 * 256
    assert products.groupby("phase").flops.sum().to_dict() == {"forward": forward, "backward": 2 * forward}
    assert set(products.query("flops > 0").precision) == {"bf16", "fp32"} and products.bytes.isna().all()
    attention = launches.query("category == 'attention' and flops > 0 and phase == 'forward'").squeeze()
    assert (attention.flops, attention.flops_basis) == (4 * 4 * 4 * 128 * 128 * 64, "upper_bound")
    assert "unknown" in set(launches.query("category == 'convolution'").flops_basis)
    assert set(launches.label) >= {"my step"} and report.summary["steps"]["count"] == 3


def test_without_ranges_there_is_time_by_unit_and_a_graph_keeps_its_time():
    report = torchflops.analyze(DATA / "nsys" / "plain.sqlite.gz")
    timed = report.by("precision").query("unit == 'tensor_core'")
    assert set(timed.precision) == {"fp64", "tf32", "fp16", "bf16"} and timed.flops.isna().all()
    assert "record --native" in repr(report) and "torch.compile" not in repr(report)
    graphs = report.by("launch").query("kernel == 'CUDA graph'")
    assert len(graphs) == 2 and set(graphs.reason) == {"graph timed as a whole"}


def test_processes_are_ranks_in_one_file_in_a_folder_and_once_converted():
    report = torchflops.analyze(path := export("mpi", "odd ?name#/run.sqlite"))
    assert report.by("launch").query("kind == 'memcpy'").groupby("rank").size().to_dict() == {0: 3, 1: 3}
    assert report.by("rank").peak_reserved_bytes.min() > 8 * (2048 * 512 + 512 * 1024 + 2048 * 1024)
    Path("converted").mkdir()
    run("convert", path, "-o", "converted/run.parquet")
    for other in map(torchflops.analyze, (path.parent, "converted")):
        assert other.summary["job"] == report.summary["job"] and not other.notes
        assert_frame_equal(other.by("launch"), report.by("launch"))


def test_the_file_is_only_read_and_its_environment_stays_in_it():
    path = changed(export("ranges", "kept/run.sqlite"), "INSERT INTO StringIds VALUES (999999, 'TOKEN=secret')")
    before = path.read_bytes()
    run("convert", path, "-o", "run.json")
    assert b"secret" not in Path("run.json").read_bytes()
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_an_older_export_may_lack_columns():
    older = changed(
        export("ranges", "older.sqlite"),
        *(f"ALTER TABLE {each}" for each in ("TARGET_INFO_GPU DROP smCount", "NVTX_EVENTS DROP textId")),
    )
    assert "roughly" in repr(report := torchflops.analyze(older))
    assert report.summary["totals"]["flops"] == torchflops.analyze(export("ranges")).summary["totals"]["flops"]


def test_what_is_no_export_is_refused_with_its_cause():
    assert "not an export of Nsight Systems" in refused("analyze", changed("other.sqlite", "CREATE TABLE t (x)"))
    Path("cut.sqlite").write_bytes(export("ranges").read_bytes()[:50_000])
    assert "cut off" in refused("analyze", "cut.sqlite")
    tables = ("KERNEL", "MEMCPY", "MEMSET")
    empty = changed(export("mpi"), *(f"DROP TABLE IF EXISTS CUPTI_ACTIVITY_KIND_{each}" for each in tables))
    assert "no work on a GPU" in refused("analyze", empty)


@pytest.mark.skipif(bool(shutil.which("ncu") or shutil.which("nsys")), reason="nsys is installed")
def test_a_report_without_nsys_gets_the_way_to_install_it():
    Path("run.nsys-rep").write_bytes(b"NVIDIA Tegra Profiler Report 1.\n\0")
    assert "developer.nvidia.com/nsight-systems" in refused("analyze", "run.nsys-rep")
