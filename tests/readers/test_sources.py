"""The analysis asks what a source observed, and never its name."""

import pandas as pd
from support import DATA, GEMMS, edited, run, total_flops

import torchflops


def resaved(trace, change):
    run("convert", trace, "-o", "first.parquet", "--force")
    events = pd.read_parquet("first.parquet")
    events.attrs["torchflops"] = change(events.attrs["torchflops"])
    events.to_parquet("second.parquet")
    return torchflops.analyze("second.parquet")


def observing(**claims):
    return lambda metadata: metadata | {"source": "new", "observed": metadata["observed"] | claims}


def test_a_new_name_turns_no_unknown_into_work_on_the_cpu():
    blind = edited(GEMMS, lambda event: event.get("cat") not in ("kernel", "cuda_runtime", "cuda_driver", "gpu_memset"))
    expected = torchflops.analyze(blind).summary | {"source": "new"}
    assert expected["totals"]["flops"] is None and resaved(blind, observing()).summary == expected
    silent = resaved(blind, lambda old: {name: old[name] for name in old.keys() - {"observed"}} | {"source": "new"})
    assert silent.summary == expected


def test_what_a_source_cannot_vouch_for_is_withheld():
    assert total_flops(resaved(GEMMS, observing(shapes=False))) is None
    steps = resaved(GEMMS, observing(wall_time=False)).summary["steps"]
    assert steps["mfu_pct"] is None and "timing" in steps["mfu_withheld"]


def test_a_version_1_file_is_known_by_its_sources_name():
    counted = torchflops.analyze(DATA.parent.parent / "traces" / "counted.parquet")
    assert counted.by("counters").counted_flops.sum() > 0 and counted.summary["totals"]["idle_pct"] is None
