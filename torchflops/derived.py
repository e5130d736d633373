"""What is worked out from reports: a comparison of two, and the projection of one onto another GPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torchflops.analysis.render.blocks import Block
from torchflops.analysis.render.compare_layout import comparison_blocks
from torchflops.analysis.render.export import to_frame
from torchflops.analysis.render.project_layout import projection_blocks
from torchflops.analysis.render.text import as_text
from torchflops.analysis.reports.compare.gate import check_comparable
from torchflops.analysis.reports.compare.runs import ComparisonSummary, TwoRuns
from torchflops.analysis.reports.projection import Elsewhere, ProjectionSummary
from torchflops.analysis.reports.views.sheet import Tree
from torchflops.files import StrPath, saved_text

if TYPE_CHECKING:
    import pandas as pd


class _Derived:
    results: TwoRuns | Elsewhere
    inputs: Sequence[str]

    def by(self, view: str | Sequence[str], *, depth: int | None = None, fold: bool = False) -> pd.DataFrame:
        """A row for each `category`, `op`, `shape`, `module`, `line`, ..., or for each combination of a list."""
        return to_frame(self.results.by(view, Tree(depth, fold)))

    def to_html(self, path: StrPath | None = None) -> str:
        """One self-contained page; also saved if `path` is given."""
        from torchflops.analysis.render.page.derived import comparison_page, projection_page

        page = comparison_page(self.results) if isinstance(self.results, TwoRuns) else projection_page(self.results)
        return saved_text(page, path, self.inputs)

    def _blocks(self) -> list[Block]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return as_text(self._blocks())

    def _repr_html_(self) -> str:
        from torchflops.analysis.render.page.document import fragment

        return fragment(self._blocks())


class Comparison(_Derived):
    """What changed from one run to another."""

    results: TwoRuns

    def __init__(self, results: TwoRuns, inputs: Sequence[str]) -> None:
        self.results, self.inputs = results, inputs

    @property
    def slowdown_pct(self) -> float:
        """What `--max-slowdown` judges. It raises where the runs' times mean different things."""
        check_comparable(self.results.before, self.results.after, "slowdown_pct")
        return self.summary["slowdown_pct"] or 0.0

    @property
    def summary(self) -> ComparisonSummary:
        """As `--format json` prints it."""
        return self.results.summary

    def _blocks(self) -> list[Block]:
        return comparison_blocks(self.results)


class Projection(_Derived):
    """An estimate of a run on another GPU."""

    results: Elsewhere

    def __init__(self, results: Elsewhere, inputs: Sequence[str]) -> None:
        self.results, self.inputs = results, inputs

    @property
    def summary(self) -> ProjectionSummary:
        """As `--format json` prints it."""
        return self.results.summary

    def _blocks(self) -> list[Block]:
        return projection_blocks(self.summary)
