import csv
import html
import io
import json
import os
import sys
from pathlib import Path

import pandas as pd
import pytest
from support import DATA, GEMMS, HOSTILE, ROOT, h200, hostile_trace, refused, run, run_json, run_python

import torchflops
from torchflops.analysis.reports.fields import TFLOPS
from torchflops.analysis.reports.views.catalogue import VIEWS
from torchflops.names import PLOTS

GROUPED = ("precision", "op", "shape", "kernel", "launch", "label", "module", "class", "line", "step", "rank", "phase")
TRACES = sorted([*DATA.glob("h200/*.json.gz"), *DATA.glob("stock/*"), *ROOT.glob("traces/*.parquet")])


@pytest.mark.parametrize("trace", TRACES, ids=lambda path: path.name)
def test_every_view_adds_up_to_the_same_flops_and_time(trace):
    report = torchflops.analyze(trace)
    totals = report.summary["totals"]
    for view in GROUPED:
        table = report.by(view)
        assert view in table and table.flops.sum() == (totals["flops"] or 0), view
        assert table.duration_us.sum() == pytest.approx(totals["duration_us"]), view
    whole = totals["wall_us"] or totals["busy_us"]
    assert report.by("category").busy_us.sum() == pytest.approx(whole)
    assert sum(part["time_us"] for part in report.summary["gap"]) == pytest.approx(whole)
    gap = report.by("gap").filter(regex="_us$")
    assert gap.drop(columns="duration_us").sum(axis=1).tolist() == pytest.approx(gap.duration_us.tolist())


@pytest.mark.parametrize("view", GROUPED)
def test_formats_agree(view):
    frame = torchflops.analyze(h200("gpt_train")).by(view, step=2)
    arguments = "analyze", h200("gpt_train"), "--by", view, "--step", 2
    from_csv = pd.read_csv(io.StringIO(run(*arguments, "--format", "csv").stdout), float_precision="round_trip")
    for other in (from_csv, pd.DataFrame(run_json(*arguments))):
        assert list(other) == list(frame) and other.flops.tolist() == frame.flops.tolist()
        assert other.duration_us.tolist() == frame.duration_us.tolist()
    assert run(*arguments).stdout.split()[0] in (view, "unit", "op")


def test_the_extension_picks_the_format_and_the_default_fits_a_screen():
    run("analyze", GEMMS, "-o", "out.json")
    assert json.loads(Path("out.json").read_text()) == torchflops.analyze(GEMMS).summary
    assert "contradicts" in refused("analyze", GEMMS, "-o", "out.json", "--format", "csv")
    assert "its steps: 1-2" in refused("analyze", GEMMS, "--step", 9)
    assert len(run("analyze", h200("gemm_shapes")).stdout.splitlines()) <= 32


@pytest.mark.parametrize(
    "trace, first, words",
    [
        ("gpt_train_fp32", "fp32_on_cuda_cores", "set_float32_matmul_precision"),
        ("attention", "math_attention", "sdpa_kernel"),
        ("transfers", "host_copies", "pin_memory"),
        ("gpt_cuda_graph", "idle", "start-up"),
        ("resnet_train", "idle", "reduce-overhead"),
    ],
)
def test_the_top_finding(trace, first, words):
    findings = torchflops.analyze(h200(trace)).findings
    assert findings[0]["kind"] == first and words in findings[0]["change"]
    assert [each["estimated_saving_us"] for each in findings] == sorted(
        (each["estimated_saving_us"] for each in findings), reverse=True
    )


@pytest.mark.parametrize(
    "trace, label, kinds",
    [
        ("gemm_shapes", "bf16 vocab", ["misaligned"]),
        ("gemm_shapes", "fp32 row", ["bandwidth_bound"]),
        ("convolutions", "dense", ["layout_transposes"]),
        ("gemm_precisions", "bf16", []),
        ("attention", "cudnn causal", []),
    ],
)
def test_findings_of_one_case(trace, label, kinds):
    findings = torchflops.analyze(h200(trace), label=label).findings
    assert [each["kind"] for each in findings] == kinds
    assert kinds != ["misaligned"] or "Pad 50257 to 50304" in findings[0]["change"]


def test_a_rate_above_the_peak_is_explained():
    assert "wrong --hardware" in torchflops.analyze(GEMMS, hardware="A100 SXM 80GB").findings[-1]["change"]


def test_an_mfu_above_100_is_explained_and_unused_peaks_are_named():
    assert "MFU's reference" in torchflops.analyze(h200("gpt_train"), hardware="T4").findings[-1]["evidence"]
    Path("cpu.toml").write_text("[cpu]\nfp32 = 1")
    assert "were not used" in torchflops.analyze(GEMMS, hardware="cpu.toml").notes[0]


def test_what_is_unknown_is_no_zero_and_what_is_partial_is_marked():
    row = torchflops.analyze(h200("gpt_train_no_shapes")).by("op").set_index("op").loc["aten::mm"]
    assert row[["flops", "flops_pct", "epilogue_flops", "tflops", "bytes", "gbs"]].isna().all()
    printed = run("analyze", DATA / "stock" / "graphs.json.gz", "--by", "precision").stdout
    assert ">= " in printed and "uncounted" in printed


def test_the_gap_names_padding_waves_and_memory():
    def parts(label):
        return torchflops.analyze(h200("gemm_shapes"), label=label).by("gap").iloc[0]

    wave = parts("bf16 wave")  # 1536 pads to 1600, and 120 tiles leave 12 of 132 SMs idle
    assert wave.padding_us == pytest.approx(wave.at_peak_us * 64 / 1536)
    assert wave.wave_us == pytest.approx((wave.at_peak_us + wave.padding_us) * 12 / 120)
    row = parts("bf16 row")
    assert row.at_peak_us + row.memory_us == pytest.approx(2 * 2 * (4096**2 + 2 * 4096) / 4800e3)


def test_a_clock_held_down_by_the_power_limit_is_a_part_of_the_gap():
    report = torchflops.analyze(ROOT / "traces" / "sustained.parquet")
    row, clocks = report.by("gap").iloc[0], report.summary["clocks"]
    assert "power limit" in clocks["throttle"]
    assert row.clock_us / row.duration_us == pytest.approx(1 - clocks["sm_clock_mhz"] / 1830, abs=0.01)


def test_names_stay_text_in_the_terminal_a_spreadsheet_and_a_plot():
    trace = hostile_trace()
    printed = run("analyze", trace, "--by", "label").stdout + run("analyze", trace).stdout
    assert "[bold]" in printed and "\x1b" not in printed
    for view in ("label", "launch", "precision", "rank"):
        cells = [
            cell
            for row in csv.reader(io.StringIO(run("analyze", trace, "--by", view, "--format", "csv").stdout))
            for cell in row
        ]
        assert "'" + HOSTILE in cells and HOSTILE not in cells
    run("analyze", trace, "--plot", "units", "-o", "units.svg")
    assert "&lt;img" in Path("units.svg").read_text()
    assert "<img" not in torchflops.analyze(trace)._repr_html_()


@pytest.mark.parametrize("kind", [kind for kind in PLOTS if kind != "threads"])
@pytest.mark.parametrize(
    "trace", [h200("gemm_shapes"), h200("resnet_train"), ROOT / "traces" / "gemm.parquet"], ids=lambda path: path.name
)
def test_no_label_of_a_plot_overlaps_another_or_leaves_the_picture(trace, kind):
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    figure = torchflops.analyze(trace).plot(kind, "plot.png")
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")
    FigureCanvasAgg(figure).draw()
    (axes,) = figure.axes
    ticks = [tick.label1 for axis in (axes.xaxis, axes.yaxis) for tick in axis._update_ticks()]
    texts = [
        *axes.texts,
        *ticks,
        axes.xaxis.label,
        axes.yaxis.label,
        axes._left_title,
        *(axes.legend_.texts if axes.legend_ else ()),
    ]
    boxes = [text.get_window_extent() for text in texts if text.get_text()]
    assert len(axes.yaxis._update_ticks()) >= 2 or kind == "units"
    assert not any(box.overlaps(other) for index, box in enumerate(boxes) for other in boxes[:index])
    assert all(figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max) for box in boxes)


def test_analysis_imports_nothing_heavy():
    code = (
        "import sys, torchflops; from torchflops.cli.main import app; app(sys.argv[1:], standalone_mode=False); "
        "print(*sys.modules)"
    )
    for trace in (GEMMS, DATA / "format_v1.parquet"):
        assert not {"torch", "matplotlib", "pandas", "dask"} & set(
            run_python("-c", code, "analyze", trace).stdout.split()
        )


def test_count_without_nsight_compute_gives_the_remedy():
    if Path("/opt/nvidia/nsight-compute").exists():
        pytest.skip("Nsight Compute is installed where `count` always looks")
    message = refused("count", "--", sys.executable, env=os.environ | {"PATH": "", "CUDA_HOME": "."})
    assert "`ncu` is not on PATH" in message and not os.listdir()


def test_one_declaration_gives_a_view_its_help_its_tooltips_and_its_row_in_the_manual():
    page, manual = torchflops.analyze(h200("gpt_train")).to_html(), (ROOT / "docs/report.md").read_text()
    assert f'<th title="{html.escape(TFLOPS.meaning)}"' in page
    listed = run("analyze", "--help").stdout
    assert all(view.meaning in listed and f"`{view.name}`" in manual for view in VIEWS.values())
