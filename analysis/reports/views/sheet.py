"""A view, and the table that it gives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torchflops.analysis.join.tables import Ledger
from torchflops.analysis.reports.fields import Field
from torchflops.analysis.reports.subject import Subject
from torchflops.columns import Array, Column, Table

Row = dict[str, Any]
Columns = dict[Field, Column]


class Sheet:
    """A table in which each column has its declaration. A missing number is NaN or None."""

    def __init__(self, columns: Columns) -> None:
        self.columns = columns

    @staticmethod
    def of_rows(rows: Sequence[Mapping[str, Any]], fields: Sequence[Field], if_empty: Sequence[Field] = ()) -> "Sheet":
        """The columns are the rows' keys, each of which must be among the fields."""
        declared = {field.name: field for field in fields}
        table = Table.from_records(rows, [field.name for field in if_empty])
        return Sheet({declared[name]: column for name, column in table.columns.items()})

    @property
    def table(self) -> Table:
        return Table(**{field.name: column for field, column in self.columns.items()})

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, rows: Array | slice) -> "Sheet":
        return Sheet({field: column[rows] for field, column in self.columns.items()})

    def rows(self) -> list[Row]:
        return self.table.records()


@dataclass(frozen=True)
class Tree:
    """How modules are rolled up."""

    depth: int | None = None
    """The parts of a module's path to keep."""
    fold: bool = False
    """Whether repeated layers share a row."""


@dataclass(frozen=True)
class Split:
    """How a view divides the ledger, which is all that it takes to combine it with others."""

    keys: Sequence[Field]
    prepared: Callable[[Ledger, Tree], Ledger] = lambda ledger, _: ledger
    """With a column for each key."""


@dataclass(frozen=True)
class View:
    name: str
    meaning: str
    """What there is a row for."""
    build: Callable[[Subject], Sheet]
    shown: Sequence[Field]
    """The columns of a table for reading. CSV, JSON and DataFrames have all."""
    title: str | None
    """Its heading, if it is on the page."""
    split: Split | None = None
