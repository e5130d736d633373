"""Column tables on NumPy. A million events hold a few thousand distinct values, so Python runs once for each.

pandas would do, but importing it takes as long as analysing a large trace.
"""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import count
from typing import Any, Generic, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")
U = TypeVar("U")
Array = NDArray[Any]
Integers = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
Rows = Integers
"""Positions in another table, with NONE for none."""
WholeNumbers = NDArray[np.object_]
"""Python integers, which never wrap."""

NONE = -1
"""An absent integer or row."""
_FEW_CODES = 6  # comparing with each is quicker than a look-up


@dataclass(frozen=True)
class Coded(Generic[T]):
    """A dictionary-encoded column: row i holds `values[codes[i]]`."""

    codes: Array
    values: Sequence[T]

    def __post_init__(self) -> None:
        # Most codes fit one byte, which saves memory and makes comparing them quicker.
        object.__setattr__(self, "codes", self.codes.astype(_code_type(len(self.values)), copy=False))

    @staticmethod
    def of(items: Iterable[U]) -> Coded[U]:
        index: defaultdict[U, int] = defaultdict(count().__next__)
        return Coded(np.fromiter(map(index.__getitem__, items), np.int32), list(index))

    @staticmethod
    def full(length: int, value: U) -> Coded[U]:
        return Coded(np.zeros(length, np.int8), [value])

    @staticmethod
    def concat(columns: Sequence[Coded[U]]) -> Coded[U]:
        merged = Coded.of(value for column in columns for value in column.values)
        starts = np.cumsum([0, *(len(column.values) for column in columns)])
        parts = [merged.codes[start:].take(column.codes) for start, column in zip(starts, columns, strict=False)]
        return Coded(np.concatenate(parts), merged.values)

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Array | slice) -> Coded[T]:
        return Coded(self.codes[rows], self.values)

    def at(self, row: int) -> T:
        value: T = self.values[self.codes[row]]
        return value

    def take(self, rows: Array, absent: U) -> Coded[T | U]:
        """The given rows, with `absent` where the row is NONE."""
        return Coded(take(self.codes, rows, len(self.values)), [*self.values, absent])

    def used(self) -> Coded[T]:
        """The same column without the values that no row holds."""
        if len(self._held) == len(self.values):
            return self
        renumbered = np.zeros(len(self.values), _code_type(len(self._held)))
        renumbered[self._held] = np.arange(len(self._held))
        return Coded(renumbered.take(self.codes), [self.values[code] for code in self._held])

    @cached_property
    def _held(self) -> list[int]:
        held: list[int] = indices(np.bincount(self.codes)).tolist()
        return held

    def distinct(self) -> Coded[T]:
        """The same column, in which equal values have equal codes."""
        used = self.used()
        return used if len(set(used.values)) == len(used.values) else Coded.concat([used])

    def map(self, function: Callable[[T], U]) -> Coded[U]:
        used = self.used()
        return Coded(used.codes, [function(value) for value in used.values])

    def array(self, dtype: Any = object) -> Array:
        values: Array = np.fromiter(self.values, dtype, len(self.values))[self.codes]
        return values

    def test(self, predicate: Callable[[T], object], among: Array | None = None) -> Array:
        """Rows outside the mask `among` are False, and their values are not tried."""
        held = self._held if among is None else self[among]._held
        found = self._has_code([code for code in held if predicate(self.values[code])])
        return found if among is None else found & among

    def isin(self, *wanted: T) -> Array:
        return self._has_code([code for code, value in enumerate(self.values) if value in wanted])

    def _has_code(self, codes: list[int]) -> Array:
        if len(codes) > _FEW_CODES:
            return mask_of(np.array(codes), len(self.values)).take(self.codes)
        found = np.zeros(len(self), bool)
        for code in codes:
            found |= self.codes == code
        return found

    def replace(self, rows: Array, other: Coded[U]) -> Coded[T | U]:
        codes = self.codes.astype(_code_type(len(self.values) + len(other.values)))
        codes[rows] = other.codes.astype(codes.dtype) + len(self.values)
        return Coded(codes, [*self.values, *other.values])

    def tolist(self) -> list[T]:
        values: list[T] = self.array().tolist()
        return values


def _code_type(values: int) -> np.dtype[Any]:
    """Signed, with room for NONE and for one more value."""
    return np.min_scalar_type(-values - 1)


def narrowed(identifiers: Array) -> Array:
    """In half the memory, if they fit. They are then only for comparing: arithmetic on them could wrap."""
    narrow = identifiers.astype(np.int32)
    return narrow if np.array_equal(narrow, identifiers) else identifiers


Column = Coded[Any] | Array


class Table:
    """Named columns of equal length. A subclass declares its columns, so that mypy catches a misspelt attribute.

    A name that is given as text or a keyword is checked when the code runs. A table may hold only some of its class's
    columns: they are added in stages, and dropped by `select`.
    """

    def __init__(self, **columns: Column) -> None:
        if (declared := self.declared()) and (unknown := columns.keys() - declared):
            raise TypeError(f"{type(self).__name__} declares no column {min(unknown)}")
        vars(self).update(columns)

    @classmethod
    @cache
    def declared(cls) -> tuple[str, ...]:
        return tuple(name for each in reversed(cls.__mro__) for name in inspect.get_annotations(each))

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __getitem__(self, rows: Array | slice) -> Self:
        return type(self)(**{name: column[rows] for name, column in self.columns.items()})

    @property
    def columns(self) -> dict[str, Any]:
        return vars(self)

    def assign(self, **columns: Column) -> Self:
        return type(self)(**self.columns | columns)

    def select(self, *names: str) -> Self:
        return type(self)(**{name: self.columns[name] for name in names})

    @classmethod
    def concat(cls, tables: Sequence[Self]) -> Self:
        def joined(parts: list[Any]) -> Column:
            return Coded.concat(parts) if isinstance(parts[0], Coded) else np.concatenate(parts)

        return cls(**{name: joined([table.columns[name] for table in tables]) for name in tables[0].columns})

    @staticmethod
    def from_records(records: Sequence[Mapping[str, Any]], names: Sequence[str] = ()) -> Table:
        """`names` are the columns of an empty table."""
        columns = dict.fromkeys(name for record in records for name in record) or names
        return Table(
            **{name: np.fromiter((each.get(name) for each in records), object, len(records)) for name in columns}
        )

    def records(self) -> list[dict[str, Any]]:
        columns = self.columns
        return [dict(zip(columns, row, strict=True)) for row in zip(*map(values_of, columns.values()), strict=True)]


def values_of(column: Column) -> list[Any]:
    """Python values, with None for a missing one."""
    if isinstance(column, Coded) or column.dtype.kind != "f":
        return list(column.tolist())
    values: list[Any] = np.where(np.isnan(column), np.array(None), column).tolist()
    return values


@dataclass(frozen=True)
class Groups:
    """Rows that agree in some columns: each row's group, and each group's first row."""

    ids: Array
    first: Array

    @staticmethod
    def of(*columns: Column) -> Groups:
        """Coded columns are compared by code; call `distinct` on one that may repeat a value."""
        key, size = np.zeros(len(columns[0]), np.int64), 1
        for column in columns:
            codes, width = (column.codes, len(column.values)) if isinstance(column, Coded) else _ranks(column)
            if size * width >= 2**62:
                key, size = _ranks(key)
            key, size = key * width + codes, size * width
        ids, size = _ranks(key)
        first = np.empty(size, np.int64)
        first[ids[::-1]] = np.arange(len(ids))[::-1]
        return Groups(ids, first)

    def __len__(self) -> int:
        return len(self.first)

    def sum(self, values: Array) -> Array:
        """Exact for integers, and of any size for Python integers in an object array."""
        totals = np.zeros(len(self), np.int64 if values.dtype == bool else values.dtype)
        rows = indices(values.astype(bool, copy=False))
        np.add.at(totals, self.ids[rows], values[rows].astype(totals.dtype))
        return totals

    def max(self, values: Array) -> Array:
        highest: Array = values[self.first]
        np.maximum.at(highest, self.ids, values)
        return highest

    def min(self, values: Array) -> Array:
        return -self.max(-values)

    def rows(self) -> list[Array]:
        order = np.argsort(self.ids, kind="stable")
        return np.split(order, np.cumsum(np.bincount(self.ids)))[:-1]


def _ranks(values: Array) -> tuple[Array, int]:
    """Each value's position among the sorted distinct values, and their number."""
    if values.dtype.kind in "bi" and len(values) and int(values.max()) - int(values.min()) < 4 * len(values):
        offsets = values.astype(np.int64) - int(values.min())
        rank = np.cumsum(np.bincount(offsets) > 0)
        return rank[offsets] - 1, int(rank[-1])
    distinct, ranks = np.unique(values, return_inverse=True)
    return ranks, len(distinct)


def apply(function: Callable[..., U], *columns: Column) -> Coded[U]:
    """`function` of each row's values, called once for each distinct combination."""
    groups = Groups.of(*columns)
    return Coded(groups.ids, list(map(function, *(column[groups.first].tolist() for column in columns))))


def indices(mask: Array) -> Array:
    return np.flatnonzero(mask)


def take(values: Array, rows: Array, absent: object = NONE) -> Array:
    """`values[rows]`, with `absent` where the row is NONE."""
    if not len(values):
        return np.full(len(rows), absent, values.dtype)
    taken: Array = values[rows]
    taken[rows == NONE] = absent
    return taken


def lookup(keys: Array, wanted: Array) -> Array:
    """The position of each wanted value among `keys` (the first, of several), or NONE."""
    order = np.argsort(keys, kind="stable")
    found = take(order, np.minimum(np.searchsorted(keys[order], wanted), len(keys) - 1))
    return np.where((take(keys, found) == wanted) & (wanted != NONE), found, NONE)


def mask_of(rows: Array, length: int) -> Array:
    mask = np.zeros(length, bool)
    mask[rows[rows != NONE]] = True
    return mask
