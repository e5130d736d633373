"""Files as they really arrive, and outputs that lose nothing."""

import gzip
import json
import os
import random
import resource
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal
from support import DATA, GEMMS, ROOT, flops_by, h200, loaded, refused, run, saved, total_flops

import torchflops
from torchflops.analysis.reports.views.catalogue import VIEWS

GEMM_FLOPS = 2 * 11 * 2 * 4096**3
NCU = DATA / "h200" / "gemm_precisions.ncu.csv"


def launches(path):
    return torchflops.analyze(path).by("launch")


@pytest.mark.parametrize(
    "name, flops",
    [
        *((name, 8192) for name in ("quote_in_label.json", "quote_in_metadata.json", "infinite_argument.json")),
        *((f"{name}.json.gz", GEMM_FLOPS) for name in ("one_line", "events_first", "bare_list", "windows")),
    ],
)
def test_awkward_files_load_whole(name, flops):
    assert total_flops(torchflops.analyze(DATA / "awkward" / name)) == flops


@pytest.mark.parametrize(
    "name, cause",
    [
        ("job_killed.json", "cut off"),
        ("copy_failed.json.gz", "cut off"),
        ("zero_bytes.json", "is empty"),
        ("config.json", "not a trace"),
        ("absent.json", "No such file"),
    ],
)
def test_bad_files_are_refused_with_their_cause(name, cause):
    assert cause in refused("analyze", DATA / "awkward" / name)


@pytest.mark.parametrize(
    "label", ['say "hi"', '{"a": "b", "c": [1]}', 'ends in "', "a: inf, b", '"pid": 1', 'x"},{"ph": "X"']
)
def test_whatever_stock_torch_pastes_into_its_json(label):
    with torch.profiler.profile(record_shapes=True) as profile:
        profile.add_metadata("note", label)
        keywords = {"low": float("-inf"), "odd": float("nan"), "text": 'a "b" c'}
        with torch.profiler.record_function(label), torch._C._profiler._RecordFunctionFast("inner", [], keywords):
            torch.ones(4, 5) @ torch.ones(5, 6)
    profile.export_chrome_trace("stock.json")
    written = label if torch.__version__ < "2.14" else label.replace('"', "'")  # by torch's own export
    assert flops_by(torchflops.analyze("stock.json"), "label") == {written: 240}


@pytest.mark.parametrize(
    "layout", [{"separators": (",", ":")}, {"indent": 8, "sort_keys": True}, {"indent": "\t", "ensure_ascii": False}]
)
def test_layout_and_order_do_not_matter_across_batches(layout):
    document = loaded(h200("resnet_train"))
    document["traceEvents"] += [
        {"name": "}, {" * 40_000, "ph": "M", "args": {"list": [{"name": float("nan")}] * 9000}}
    ] * 24
    random.Random(0).shuffle(document["traceEvents"])
    assert_frame_equal(launches(saved(document, **layout)), launches(h200("resnet_train")))


def test_times_since_1970_keep_their_nanoseconds():
    event = '{"ph":"X","cat":"kernel","name":"k","ts":1712195495508491.%s,"dur":0.001,"args":{"device":0}}'
    Path("t.json").write_text(f"[{event % '001'},{event % '124'}]")
    assert launches("t.json").start_us.tolist() == [0, 0.123]


@pytest.mark.parametrize("trace", [h200("gpt_train_stacks"), h200("gpt_cuda_graph"), NCU])
def test_a_trace_its_parquet_and_its_timeline_agree(trace):
    run("convert", trace, "-o", "a [1] é.parquet")
    run("convert", "a [1] é.parquet", "-o", "timeline.json.gz")
    assert_frame_equal(launches("a [1] é.parquet"), launches(trace))
    assert_frame_equal(launches("timeline.json.gz"), launches(trace))
    kernels = [event["args"] for event in loaded("timeline.json.gz")["traceEvents"] if event.get("cat") == "kernel"]
    assert sum(each["flops"] for each in kernels) == total_flops(torchflops.analyze(trace))
    assert all({"tflops", "unit", "precision"} <= set(each) for each in kernels)


def test_nsight_computes_csv_may_have_been_through_pandas_or_a_spreadsheet():
    frame = pd.read_csv(NCU, skiprows=3)
    frame[frame.columns[::-1]].to_csv("again.csv", index=False, sep=";", encoding="utf-8-sig", lineterminator="\r\n")
    assert_frame_equal(launches("again.csv"), launches(NCU))


def test_every_format_version_still_opens():
    assert total_flops(torchflops.analyze(DATA / "format_v1.parquet")) == GEMM_FLOPS


def test_pandas_reads_a_trace_and_may_filter_it():
    frame = pd.read_parquet(DATA / "format_v1.parquet")
    assert frame.query("category == 'kernel'").duration_ns.sum() == 31_976_447
    frame[frame.name != "cudaFuncGetAttributes"].to_parquet("filtered.parquet")
    report = torchflops.analyze("filtered.parquet")
    assert total_flops(report) == GEMM_FLOPS and "edited" in report.notes[0] and not report.summary["complete"]
    frame.drop(columns="thread").to_parquet("narrow.parquet")
    assert "lacks the columns thread" in refused("analyze", "narrow.parquet")
    frame.attrs.clear()
    frame.to_parquet("bare.parquet")
    assert "metadata" in refused("analyze", "bare.parquet")


def test_a_newer_format_is_refused():
    table = pq.read_table(DATA / "format_v1.parquet")
    pq.write_table(table.replace_schema_metadata({"torchflops": '{"format_version": 2}'}), "next.parquet")
    assert "format version 2" in refused("analyze", "next.parquet")


@pytest.mark.parametrize(
    "content, cause",
    [
        (lambda: gzip.compress(b'{"traceEvents":[' + b" " * 2**27, 1), "not a trace"),
        (lambda: gzip.compress(b"[" + b'{"ph":"M"},' * 2**23), "unpacks to more"),
        (lambda: b'{"a":' + b"[" * 10**6, "nested"),
        (lambda: b"\x89PNG\r\n", "not a trace"),
        (lambda: b'{"traceEvents": [{"ph": "X", "cat": "v8", "name": "gc", "ts": 1, "dur": 1}]}', "not a PyTorch"),
        (lambda: NCU.read_bytes()[:-900], "cut off"),
    ],
)
def test_limits_and_foreign_files(content, cause):
    Path("file").write_bytes(content())
    assert cause in refused("analyze", "file")


def test_no_text_of_a_trace_is_run():
    document = loaded(GEMMS)
    for event in document["traceEvents"]:
        if "Concrete Inputs" in event.get("args", {}):
            event["args"]["Concrete Inputs"] = ["open('ran', 'w')"] * len(event["args"]["Concrete Inputs"])
    assert total_flops(torchflops.analyze(saved(document))) == GEMM_FLOPS and not Path("ran").exists()


def every_view(path):
    with suppress(torchflops.TorchflopsError):
        report = torchflops.analyze(path)
        repr(report)
        for view in VIEWS:
            report.by(view)


@pytest.mark.parametrize(
    "source", [GEMMS, DATA / "format_v1.parquet", NCU, ROOT / "traces" / "gemm.parquet"], ids=lambda path: path.name
)
@given(data=st.data())
def test_damaged_bytes_give_a_result_or_a_clear_error(source, data):
    content = bytearray(gzip.decompress(source.read_bytes()) if source.suffix == ".gz" else source.read_bytes())
    start = data.draw(st.randoms(use_true_random=True)).randrange(len(content))
    content[start : start + data.draw(st.sampled_from([0, 1, 3, 50, 10**6]))] = data.draw(st.binary(max_size=3))
    Path("damaged").write_bytes(content)
    every_view("damaged")


ODD_VALUES = [None, -1, 0, 2**70, 1e300, "", "x", [], [[]], [[-1, "a"]], [None], {"a": 1}, True]


@given(
    st.randoms(use_true_random=True),
    st.sampled_from(ODD_VALUES),
    st.sampled_from([GEMMS, h200("gpt_cuda_graph"), h200("mlp_triton_templates")]),
)
def test_damaged_values_give_a_result_or_a_clear_error(chance, value, trace):
    document = loaded(trace)
    event = chance.choice([event for event in document["traceEvents"] if event["ph"] == "X"])
    place = chance.choice([event, event["args"], event["args"], document["deviceProperties"][0], document])
    place[chance.choice(list(place))] = value
    every_view(saved(document))


def test_a_cut_anywhere_is_never_taken_for_the_whole():
    content = gzip.decompress(GEMMS.read_bytes()).rstrip()
    for length in (*range(10, len(content), 397), len(content) - 1):
        Path("cut.json").write_bytes(content[:length])
        with pytest.raises(torchflops.TorchflopsError, match="cut off"):
            torchflops.analyze("cut.json")


def test_outputs_never_replace_a_trace_unasked_or_an_input():
    shutil.copy(DATA / "awkward" / "quote_in_label.json", "in.json")
    Path("old.parquet").write_text("precious")
    assert "--force" in refused("convert", "in.json", "-o", "old.parquet")
    assert "cut off" in refused("convert", DATA / "awkward" / "job_killed.json", "-o", "old.parquet", "--force")
    assert "also an input" in refused("analyze", "in.json", "-o", "./in.json")
    assert "cannot write" in refused("convert", "in.json", "-o", "absent/new.parquet")
    assert "cannot tell a format" in refused("analyze", "in.json", "-o", "old.parquet")
    assert Path("old.parquet").read_text() == "precious" and sorted(os.listdir()) == ["in.json", "old.parquet"]


def test_a_full_disk_leaves_the_old_trace():
    def small_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    Path("old.parquet").write_text("precious")
    assert "cannot write" in refused("convert", GEMMS, "-o", "old.parquet", "--force", preexec_fn=small_disk)
    assert Path("old.parquet").read_text() == "precious" and os.listdir() == ["old.parquet"]


def test_of_two_writers_neither_loses_its_trace():
    with pytest.raises(torchflops.TorchflopsError, match="another program wrote"), torchflops.record("run.parquet"):
        torch.ones(4, 5) @ torch.ones(5, 6)
        Path("run.parquet").write_text("theirs")
    (ours,) = Path().glob("run-*.parquet")
    assert Path("run.parquet").read_text() == "theirs" and total_flops(torchflops.analyze(ours)) == 240


def test_without_a_name_each_trace_gets_a_new_one():
    for _ in range(2):
        run("convert", GEMMS)
    assert len(list(Path().glob("torchflops-*.parquet"))) == 2
    assert json.loads(run("analyze", next(Path().glob("*.parquet")), "--format", "json").stdout)["complete"]
