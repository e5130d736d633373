"""The join that `record --native` makes on a GPU, on a real export and the log of the same run."""

import gzip

from support import DATA, check_cublas_calls

from torchflops.api import report_on
from torchflops.native.cublas import with_products
from torchflops.readers.opening import read_traces

LOG = gzip.decompress((DATA / "nsys" / "calls.log.gz").read_bytes()).decode().splitlines()


def joined(log):
    (trace,) = read_traces(DATA / "nsys" / "calls.sqlite.gz")
    return report_on(with_products(trace, log), "calls")


def test_each_kind_of_product_gets_its_sizes():
    check_cublas_calls(joined(LOG))


def test_a_log_that_lost_a_line_shifts_no_size_onto_another_call():
    report = joined(LOG[1:])
    assert report.by("launch").query("flops > 0").flops.tolist() == [2 * 1280 * 512 * 448]  # the other thread's
    assert "do not agree" in report.notes[0]
