"""`analyze` on the files that a meter writes."""

import gzip
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import GEMMS, refused, run, run_json, run_python

import torchflops
from torchflops.meter_file import COLUMNS

FLOPS = 40 * 10**12
NO_PEAK = 'no "dense" peak is known, so give --mfu-peak'


def steps(count=1000, slowdown=1.0, noise=0.0, seed=0, began=1.8e9, **columns):
    """100 ms and 40% of the peak each, unless told otherwise."""
    step_us = 1e5 * slowdown * np.exp(np.random.default_rng(seed).normal(0, noise, count))
    usual = {"step": range(count), "stage": "train", "model_flops": FLOPS, "flops_basis": "exact", "step_us": step_us}
    usual |= {"tokens": 4096, "mfu_peak_tflops": 1000.0, "own_us": step_us / 3, "rank": 0, "world_size": 1}
    table = pd.DataFrame(usual | columns).reindex(columns=COLUMNS)
    return table.assign(time=(began + table.step_us.cumsum() / 1e6).round(3))


def slower(count, *spans):
    factors = np.ones(count)
    for span, factor in spans:
        factors[span] = factor
    return factors


def written(*runs, name="steps.csv"):
    Path(name).parent.mkdir(exist_ok=True)
    pd.concat(runs).to_csv(name, index=False)
    return name


def summary_of(*runs, **options):
    return torchflops.analyze(written(*runs), **options).summary


def job(own=(1, 1, 1, 1), work=(1, 1, 1, 1), count=300, noise=0.03, seed=0, name="steps.rank{}.csv"):
    """In lockstep: every rank's step lasts until the slowest is done."""
    random = np.random.default_rng(seed)
    own_us = [3e4 * factor * np.exp(random.normal(0, noise, count)) for factor in own]
    for rank, each in enumerate(own_us):
        columns = {"own_us": each, "step_us": np.max(own_us, axis=0) + 7e4, "model_flops": int(FLOPS * work[rank])}
        written(steps(count, rank=rank, world_size=len(own), **columns), name=name.format(rank))
    return "steps.csv"


def spans(records):
    return [(each["first_step"], each["last_step"]) for each in records]


def test_mfu_is_all_work_over_all_time():
    evaluation = steps(1, step=[50], stage="eval", model_flops=FLOPS // 4)
    train = steps(100, slower(100, (slice(60, 80), 2)))
    name = written(train[:50], evaluation, train[50:])
    first, second = run_json("analyze", name)["stages"]
    assert (first["stage"], first["steps"], first["step_us"], first["model_flops"]) == ("train", 100, 1e5, 100 * FLOPS)
    assert (first["mfu_pct"], first["tflops"]) == pytest.approx((40 / 1.2, 400 / 1.2))
    assert first["tokens_per_second"] == pytest.approx(40960 / 1.2)
    assert (second["stage"], second["steps"], second["mfu_pct"]) == ("eval", 1, pytest.approx(10))
    text = run("analyze", name).stdout
    assert "33.3%" in text and "1 slow stretch, against the usual 400 TFLOP/s: 2.00 s lost" in text
    assert run("analyze", name, "--format", "csv").stdout.startswith("stage,steps,")
    assert torchflops.analyze(name).by("step").step.tolist()[49:53] == [49, 50, 50, 51]


def test_warm_up_stretches_and_stalls_are_told_apart():
    factors = slower(
        5000, (0, 80), (1, 3), (slice(499, None, 500), 20), (slice(1100, 1400), 1.5), (slice(1450, 1460), 2)
    )
    summary = summary_of(steps(5000, factors, noise=0.01))
    assert spans(summary["warm_ups"]) == [(0, 1)]
    assert spans(summary["slow_stretches"]) == [(1100, 1399), (1450, 1459)]
    stretch = summary["slow_stretches"][0]
    assert (stretch["usual_pct"], stretch["lost_us"]) == pytest.approx((100 / 1.5, 15e6), rel=0.01)
    assert (summary["stalls"]["count"], summary["stalls"]["every"]) == (10, 500)
    assert summary["stalls"]["lost_us"] == pytest.approx(19e6, rel=0.02)


def test_a_run_that_stays_slow_is_judged_by_its_good_start():
    assert spans(summary_of(steps(1000, slower(1000, (slice(350, None), 1.3)), 0.01))["slow_stretches"]) == [(350, 999)]


def test_a_stretch_shows_through_noise():
    [found] = spans(summary_of(steps(5000, slower(5000, (slice(2000, 2500), 1.3)), 0.12))["slow_stretches"])
    assert found == pytest.approx((2000, 2499), abs=15)


@pytest.mark.parametrize("noise", [0, 0.02, 0.1, 0.3])
@pytest.mark.parametrize("count", [1, 2, 7, 60, 20_000])
def test_noise_is_not_slow(noise, count):
    summary = summary_of(steps(count, noise=noise))
    assert (summary["slow_stretches"], summary["warm_ups"], summary["stalls"]) == ([], [], None)


def test_longer_and_shorter_batches_are_not_slow():
    lengths = slower(1000, (slice(300, 500), 3), (700, 5))
    work = (FLOPS * lengths * slower(1000, (slice(99, None, 500), 0.2))).astype(int)
    summary = summary_of(steps(1000, lengths, 0.01, model_flops=work))
    assert (summary["slow_stretches"], summary["stalls"]) == ([], None)


@pytest.mark.parametrize("lengths", [np.tile(np.linspace(1, 0.1, 50), 40), slower(2000, (slice(0, 600), 0.25))])
def test_a_low_rate_from_short_batches_is_no_slow_stretch(lengths):
    work, times = (FLOPS * lengths).astype(int), 0.3 + lengths
    summary = summary_of(steps(2000, times, 0.02, model_flops=work))
    assert (summary["slow_stretches"], summary["warm_ups"]) == ([], [])
    summary = summary_of(steps(2000, times * slower(2000, (slice(1000, 1300), 2)), 0.02, model_flops=work))
    assert spans(summary["slow_stretches"]) == [pytest.approx((1000, 1299), abs=50)]  # one cycle of lengths


def test_a_stretch_is_shaded_where_all_steps_have_one_number():
    name = written(steps(100, slower(100, (slice(40, 60), 2)), stage="eval", step=0))
    [shade] = [each for each in torchflops.analyze(name).plot().axes[0].patches if each.get_label() == "slow stretch"]
    assert (shade.get_x(), shade.get_width()) == pytest.approx((4, 4))


def test_each_run_has_its_own_warm_up_and_usual_rate():
    summary = summary_of(steps(200, slower(200, (0, 50))), steps(300, 2 * slower(300, (0, 50)), began=1.9e9))
    assert [(each["steps"], each["usual_tflops"]) for each in summary["runs"]] == [(200, 400), (300, 200)]
    assert [each["run"] for each in summary["warm_ups"]] == [0, 1] and not summary["slow_stretches"]


def test_steps_without_a_count_are_left_out_and_explained():
    unknown = steps(10, 5, step=range(90, 100), model_flops=None, flops_basis="unknown", mfu_withheld="a, b")
    [stage] = summary_of(steps(90), unknown, mfu_peak=800)["stages"]
    assert (stage["mfu_pct"], stage["uncounted"]) == (pytest.approx(50), {"a, b": 10})
    assert "10 train steps (5.00 s), left out of the FLOP rates: a, b" in run("analyze", "steps.csv").stdout
    report = torchflops.analyze(written(unknown))
    assert "cannot be told" in repr(report) and report.plot().axes[0].get_ylabel() == "steps/s"


def test_without_a_peak_the_flop_rate_is_judged_and_plotted():
    cpu = steps(
        200, slower(200, (slice(90, 120), 2)), model_flops=6 * 10**6, mfu_peak_tflops=None, mfu_withheld=NO_PEAK
    )
    report = torchflops.analyze(written(cpu))
    assert spans(report.summary["slow_stretches"]) == [(90, 119)]
    assert "60.0 MFLOP/s" in repr(report) and report.summary["stages"][0]["mfu_withheld"] == NO_PEAK
    assert report.plot().axes[0].get_ylabel() == "MFLOP/s"
    assert summary_of(cpu[:50], mfu_peak=6e-4)["stages"][0]["mfu_pct"] == pytest.approx(10)


def test_another_peak_and_some_steps():
    name = written(steps(100, slower(100, (slice(50, None), 2)), flops_basis="upper_bound"))
    [stage] = run_json("analyze", name, "--hardware", "H200 SXM", "--mfu-peak", "fp8", "--step", "60-500")["stages"]
    assert (stage["steps"], stage["mfu_bound"]) == (40, "at most")
    assert stage["mfu_pct"] == pytest.approx(100 * 200 / 1979, rel=1e-3)
    assert "above the peak" in torchflops.analyze(name, mfu_peak=100).summary["stages"][0]["mfu_withheld"]


def test_another_peak_leaves_other_reasons_standing():
    [stage] = summary_of(steps(10, mfu_withheld="a part has no count"), mfu_peak=500)["stages"]
    assert (stage["mfu_pct"], stage["mfu_withheld"]) == (None, "a part has no count")


@pytest.mark.parametrize("flops", [2**62 + 1, 2**70 + 1])
def test_counts_stay_exact(flops):
    for rank in range(4):
        written(steps(5, model_flops=[flops] * 5, rank=rank, world_size=4), name=f"run/rank{rank}.csv")
    report = torchflops.analyze("run")
    assert report.summary["stages"][0]["model_flops"] == 20 * flops
    assert report.by("step").model_flops.tolist() == [4 * flops] * 5


def test_every_way_to_name_a_job():
    job(), job(name="run/rank{}.csv")
    Path("run/config.json").write_text('{"layers": 2}')
    run("analyze", "run", "--by", "step", "-o", "run/table.csv")
    whole = torchflops.analyze("steps.csv").summary
    assert whole["runs"][0]["ranks"] == 4 and whole["complete"]
    for source in ("run", "steps.rank*.csv", list(Path().glob("steps.rank*")), f"file://{Path('run').resolve()}"):
        assert torchflops.analyze(source).summary == whole
    Path("all.csv").write_text("".join(each.read_text() for each in Path().glob("steps.rank*")))
    assert torchflops.analyze("all.csv").summary == whole
    shutil.copy(GEMMS, "run")
    assert "precision" in torchflops.analyze("run").summary


def test_a_jobs_step_takes_as_long_as_its_slowest_rank():
    written(steps(50, rank=0, world_size=3), name="steps.rank0.csv")
    written(steps(49, 2, rank=2, world_size=3, mfu_peak_tflops=600, own_us=None), name="steps.rank2.csv")
    report = torchflops.analyze("steps.csv")
    [stage] = report.summary["stages"]
    assert (stage["mfu_pct"], stage["uncounted"]) == (pytest.approx(25), {"not every rank recorded this step": 1})
    assert "missing rank 1" in report.notes[0] and not report.summary["complete"]
    assert [(each["rank"], each["judged_by"]) for each in report.summary["slow_ranks"]] == [(2, "step_us")]
    assert report.by("rank").tflops.tolist() == pytest.approx([400, 200])


def test_ranks_runs_are_matched_when_one_rank_missed_a_run():
    first, second = ({"world_size": 2, "began": began} for began in (1.8e9, 1.9e9))
    evaluation = steps(1, step=[0], stage="eval", **second)
    written(steps(10, **first), evaluation, steps(20, **second), name="steps.rank0.csv")
    written(steps(20, rank=1, **second), name="steps.rank1.csv")
    summary = torchflops.analyze("steps.csv").summary
    assert [(each["steps"], each["missing_ranks"]) for each in summary["runs"]] == [(10, [1]), (20, [])]
    assert [each["mfu_pct"] for each in summary["stages"]] == pytest.approx([40, 40])


@pytest.mark.parametrize(
    ("own", "work", "cause"), [(1.4, 1, "slower"), (1.4, 1.4, "more work"), (2, 1.4, "more work and slower")]
)
def test_a_slow_rank_is_named_in_lockstep(own, work, cause):
    report = torchflops.analyze(job((1, 1, own, 1), (1, 1, work, 1)))
    [found] = report.summary["slow_ranks"]
    assert (found["rank"], found["cause"], found["time_ratio"]) == (2, cause, pytest.approx(own, rel=0.02))
    assert "rank 2" in repr(report) and report.by("rank").slow.dropna().to_dict() == {2: cause}


def test_a_rank_that_is_slow_for_a_while_is_named_with_its_stretch():
    summary = torchflops.analyze(job((1, slower(300, (slice(100, 140), 3))))).summary
    assert spans(summary["slow_ranks"]) == spans(summary["slow_stretches"]) == [(100, 139)]
    assert summary["slow_stretches"][0]["slow_ranks"] == "1"


@pytest.mark.parametrize("count", [3, 6, 12, 100])
def test_no_rank_is_named_on_noise(count):
    for seed in range(5):
        assert torchflops.analyze(job(count=count, noise=0.3, seed=seed)).summary["slow_ranks"] == []


def test_a_line_cut_anywhere_is_skipped():
    text = Path(written(steps(4, mfu_withheld=NO_PEAK, mfu_peak_tflops=None))).read_text()
    header, *rows = text.splitlines(keepends=True)
    for length in range(1, rows[3].rindex(".")):
        for rerun in ("", "\n" + "".join(rows)):
            Path("steps.csv").write_text(header + "".join(rows[:3]) + rows[3][:length] + rerun)
            report = torchflops.analyze("steps.csv")
            assert report.summary["stages"][0]["steps"] == (7 if rerun else 3), rows[3][:length]
            assert report.notes == ["Skipped 1 line cut short, as by a kill, in steps.csv."]


def test_a_file_that_was_saved_again():
    table = steps(50, slower(50, (slice(20, 30), 2)))
    expected = summary_of(table)
    floats = table.astype(dict.fromkeys(["step", "model_flops", "rank"], float))[list(reversed(COLUMNS))]
    floats.to_csv("excel.csv", encoding="utf-8-sig", lineterminator="\r\n", sep=";", decimal=",", index=False)
    table.sort_values("time", ascending=False).to_csv("sorted.csv")
    Path("steps.csv.gz").write_bytes(gzip.compress(Path("steps.csv").read_bytes()))
    for name in ("excel.csv", "sorted.csv", "steps.csv.gz"):
        assert torchflops.analyze(name).summary == expected, name


def test_the_last_bin_is_as_wide_as_the_others():
    line = torchflops.analyze(written(steps(60_000, slower(60_000, (-1, 5))))).plot().axes[0].patches[0]
    assert line.get_data().values[-1] > 35


def test_pictures_bin_the_steps_and_keep_text_as_text():
    hostile = "=<script>alert(1)</script>"
    name = written(steps(30_000, noise=0.02), steps(1, stage=hostile, model_flops=None, mfu_withheld=hostile))
    for output in ("plot.png", "plot.svg", "page.html"):
        run("analyze", name, "-o", output)
    assert Path("plot.svg").stat().st_size < 200_000 and "MFU over time" in Path("plot.svg").read_text()
    assert "<script>alert" not in Path("page.html").read_text()
    assert f"'{hostile}" in run("analyze", name, "--format", "csv").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["analyze", "steps.csv", "--by", "kernel"], "no view 'kernel'"),
        (["analyze", "steps.csv", "--by", "stepp"], "choose from stage, stretch"),
        (["analyze", "steps.csv", "--formulas", "steps.csv"], "--formulas needs a trace"),
        (["analyze", "steps.csv", "--step", "0-5000000"], "up to a million"),
        (["analyze", "steps.csv", "--label", "x"], "--label needs a trace"),
        (["analyze", "steps.csv", "--plot", "roofline", "-o", "x.png"], "no plot 'roofline'"),
        (["analyze", "steps.csv", "--mfu-peak", "fp8"], "needs --hardware"),
        (["analyze", "steps.csv", "--step", "70"], "its highest is 9"),
        (["analyze", "steps.csv", "-o", "steps.csv"], "also an input"),
        (["analyze", "steps.csv", GEMMS], "one at a time"),
        (["analyze", "empty.csv"], "no whole step"),
        (["analyze", "bad.csv"], "in the column step_us"),
        (["convert", "steps.csv"], "a meter's steps"),
        (["compare", "steps.csv", "steps.csv"], "from a meter"),
    ],
)
def test_what_makes_no_sense_is_refused(arguments, message):
    written(steps(10)), written(steps(10)[:0], name="empty.csv")
    written(steps(10).assign(step_us="fast"), name="bad.csv")
    assert message in refused(*arguments)


def test_only_what_is_needed_is_imported():
    code = "import sys, torchflops; repr(torchflops.analyze(sys.argv[1])); print(*sys.modules)"
    assert not {"pandas", "matplotlib", "torch"} & set(run_python("-c", code, written(steps(10))).stdout.split())
    assert "pyarrow.csv" not in run_python("-c", code, GEMMS).stdout.split()
