import json

import pyarrow.parquet as pq
import pytest
from support import DATA, ROOT, h200, run

import torchflops

TRACES = ROOT / "traces"


def advised(name, side="before"):
    return {
        each["kind"]: each
        for each in reversed(torchflops.analyze(DATA / "advised" / f"{name}.{side}.parquet").findings)
    }


@pytest.mark.parametrize(
    "name, kind, words",
    [
        ("llama", "unfused_chains", "torch.compile(model)"),
        ("autocast_weights", "casts_and_copies", "model.to(torch.bfloat16)"),
        ("needless_contiguous", "casts_and_copies", ".contiguous()"),
        ("adamw", "unfused_optimizer", "AdamW(..., fused=True)"),
        ("loss_autocast", "unfused_loss", "torch.compile"),
        ("flash_128", "slow_attention", "CUDNN_ATTENTION"),
        ("efficient_128", "slow_attention", "CUDNN_ATTENTION"),
        ("crossed_layouts", "below_bandwidth", "one layout"),
        ("item_in_the_loop", "host_wait", "Keep the value on the GPU"),
    ],
)
def test_a_finding_predicts_what_was_measured_and_goes_once_it_is_followed(name, kind, words):
    before_us, after_us = json.loads((DATA / "advised" / f"{name}.json").read_text())
    finding = advised(name)[kind]
    assert words in finding["change"]
    assert finding["step_saving_us"] == pytest.approx(before_us - after_us, rel=0.25)
    assert kind not in advised(name, "after")


def test_the_example_leads_from_the_report_to_an_edit():
    first, loss, *_ = torchflops.analyze(TRACES / "train_bf16.parquet").findings
    assert first["kind"] == "unfused_chains" and "blocks.*.norm1" in first["modules"]
    assert first["estimated_saving_us"] == pytest.approx(4 * first["step_saving_us"], rel=0.01)  # the median step
    file, number = loss["lines"][0].split(":")
    assert "cross_entropy" in (ROOT / file).read_text().splitlines()[int(number) - 1]
    gain = torchflops.compare(TRACES / "train_bf16.parquet", TRACES / "train_compiled.parquet").summary
    assert first["step_saving_us"] == pytest.approx(gain["before_step_us"] - gain["after_step_us"], rel=0.25)
    assert loss["lines"][0] in run("analyze", TRACES / "train_bf16.parquet").stdout


def test_nothing_is_advised_that_the_program_already_does():
    assert [each["kind"] for each in torchflops.analyze(TRACES / "train_compiled.parquet").findings] == ["unfused_loss"]
    assert not any("bfloat16" in each["change"] or "fused=" in each["change"] for each in advised("llama").values())
    assert not any("compile(model" in each["change"] for each in torchflops.analyze(h200("gpt_compiled")).findings)


def test_the_call_that_waits_is_named_with_its_line():
    finding = advised("item_in_the_loop")["host_wait"]
    assert finding["title"] == ".item() makes the GPU wait" and finding["lines"][0].startswith("benchmarks/advised.py:")


def test_hardware_says_that_it_is_no_prediction():
    (note,) = torchflops.analyze(h200("gpt_train"), hardware="B200").notes
    assert "This ran on NVIDIA H200, not on B200" in note and "torchflops project" in note
    assert not torchflops.analyze(h200("gpt_train"), hardware="H200").notes


def test_one_slow_step_sways_no_saving():
    table = pq.read_table(TRACES / "train_bf16.parquet")
    durations, names = table["duration_ns"].to_pylist(), table["name"].to_pylist()
    durations[max(row for row, name in enumerate(names) if name.startswith("nvjet"))] += 10**9
    place = table.schema.get_field_index("duration_ns")
    pq.write_table(table.set_column(place, table.schema.field(place), [durations]), "slow.parquet")
    usual, slow = (
        {each["title"]: each["step_saving_us"] for each in torchflops.analyze(trace).findings}
        for trace in (TRACES / "train_bf16.parquet", "slow.parquet")
    )
    assert slow == pytest.approx(usual, rel=0.02)
