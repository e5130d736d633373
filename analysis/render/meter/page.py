"""A metered run as one HTML page."""

from torchflops.analysis.render.blocks import grid
from torchflops.analysis.render.meter.layout import meter_blocks
from torchflops.analysis.render.meter.plot import draw
from torchflops.analysis.render.page import MOST_ROWS, filled_page
from torchflops.analysis.reports.meter.results import MeterResults
from torchflops.analysis.reports.meter.views import meter_view


def meter_page(results: MeterResults) -> str:
    tables = []
    for name in ("stretch", "rank"):
        view = meter_view(name)
        if len(sheet := view.build(results)) > 1:
            shown = grid(sheet[:MOST_ROWS].rows(), view.shown)
            tables.append({"view": name, "heading": view.title, "grid": shown, "total": len(sheet)})
    return filled_page([draw(results)], notes=results.job.notes, answer=meter_blocks(results.summary), tables=tables)
