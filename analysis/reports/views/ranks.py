"""A job's ranks side by side."""

from operator import itemgetter

from torchflops.analysis.metrics.collectives import waits_by_rank
from torchflops.analysis.metrics.digest import Process
from torchflops.analysis.reports import fields as f
from torchflops.analysis.reports.fields import Field
from torchflops.analysis.reports.subject import Subject
from torchflops.analysis.reports.views.collectives import WAIT
from torchflops.analysis.reports.views.grouping import grouped
from torchflops.analysis.reports.views.sheet import Columns, Sheet, Split, View
from torchflops.columns import Groups

_COMPUTE = Field("compute_us", f.TIME, "compute", "Busy time without collectives, in which the faster ranks wait")
_COMMUNICATION = Field("communication_us", f.TIME, "communication", "Time in collectives")
_EXPOSED = Field("exposed_communication_us", f.TIME, "exposed comm.", "Time in collectives that compute did not hide")
_HOST = Field("host", f.TEXT, "host", "The machine's name")
_STEPS = Field("steps", f.TALLY, "steps", "Steps in the rank's trace")
_WALL = Field("wall_us", f.TIME, "wall", "From the first work to the last")
_ALLOCATED = Field("peak_allocated_bytes", f.SIZE, "peak allocated", "The most GPU memory that tensors took")
_RESERVED = Field("peak_reserved_bytes", f.SIZE, "peak reserved", "The most GPU memory that the process held")


def _build(subject: Subject) -> Sheet:
    ranks = subject.job.digest.ranks
    groups, communicating = Groups.of(ranks.rank.distinct()), ranks.category.isin("collectives")
    times: Columns = {
        _COMPUTE: groups.sum(ranks.busy_ns * ~(communicating | ranks.kind.isin("memcpy"))) / 1000,
        _COMMUNICATION: groups.sum(ranks.duration_ns * communicating) / 1000,
        _EXPOSED: groups.sum(ranks.busy_ns * communicating) / 1000,
    }
    waits = waits_by_rank(subject.exchanges)
    times[WAIT] = ranks.rank[groups.first].map(lambda rank: waits[rank] / 1000 if rank in waits else None)
    sheet = grouped(ranks, f.RANK, extra=lambda _: times)
    processes = {process.metadata.rank or 0: process for process in subject.job.digest.processes}
    facts = [_facts(processes[row["rank"]]) for row in sheet.rows()]
    rows = [
        row | {field.name: value for field, value in own.items()} for row, own in zip(sheet.rows(), facts, strict=True)
    ]
    declared = [*sheet.columns, *(field for own in facts[:1] for field in own)]
    return Sheet.of_rows(sorted(rows, key=itemgetter("rank")), declared, [f.RANK, f.FLOPS, f.DURATION])


def _facts(process: Process) -> dict[Field, object]:
    return {
        _HOST: process.metadata.host,
        f.DEVICE: ", ".join(dict.fromkeys(device.name for device in process.devices)),
        _STEPS: len(process.steps),
        _WALL: process.wall_ns and process.wall_ns / 1000,
        _ALLOCATED: process.peak_allocated_bytes,
        _RESERVED: process.peak_reserved_bytes,
    }


RANK_VIEW = View(
    "rank",
    "Process of a job",
    _build,
    [f.RANK, _HOST, f.FLOPS, _COMPUTE, _EXPOSED, WAIT, f.TFLOPS, f.PEAK_PCT, _ALLOCATED],
    "Ranks",
    split=Split([f.RANK]),
)
