"""Formulas looked up by operator name."""

import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple, TypeVar

from torchflops.analysis.formulas import reasons
from torchflops.analysis.formulas.arguments import NotRecordedError, parse_arguments, tensors_in
from torchflops.analysis.formulas.classes import may_do_arithmetic
from torchflops.analysis.formulas.traffic import elements_in_list, memory_traffic
from torchflops.analysis.formulas.work import Category, Work, shape_text, unknown
from torchflops.names import Precision, Unit
from torchflops.trace.events import from_attributes

Function = TypeVar("Function", bound=Callable[..., Any])


class Lengths(NamedTuple):
    """Sums over the requests in a serving engine's step."""

    queries: int
    keys: int
    pairs: int
    """Under a causal mask, for one head."""


class Call(NamedTuple):
    name: str
    arguments: list[Any]
    attributes: dict[str, Any]
    data: dict[str, Any]
    """What `record` read of its tensors."""
    lengths: Lengths | None
    """Where an engine's label gives them."""


class Formula(NamedTuple):
    work: Callable[[Call], Work]
    category: Category
    yields_to_inner: bool = False
    """A product gives way to the products inside it; other operators own whatever runs inside them."""
    needs_shapes: bool = True
    last_resort: bool = False
    """It counts only where no operator around it has a count."""


UNMODELLED = Formula(lambda _: unknown(reasons.UNKNOWN_OPERATOR), "other", yields_to_inner=True)
_BY_NAME: dict[str, Formula] = {}
_BY_PATTERN: dict[str, Formula] = {}


def add(formula: Formula, *names: str) -> None:
    """A name without a namespace is aten's, `::name` has none, and `*` stands for any text."""
    for name in names:
        if "*" in name:
            _BY_PATTERN[name] = formula
        else:
            _BY_NAME[name.removeprefix("::") if "::" in name else f"aten::{name}"] = formula


@cache
def _patterns() -> tuple[re.Pattern[str], list[Formula]]:
    """One search for all. Every module of formulas has been imported by the time of the first."""
    groups = (f"({'.*'.join(map(re.escape, each.split('*')))})$" for each in _BY_PATTERN)
    return re.compile("|".join(groups)), list(_BY_PATTERN.values())


def formula(category: Category, *names: str, yields_to_inner: bool = False) -> Callable[[Function], Function]:
    """Registers a function that takes the operator's own arguments, in order."""

    def register(function: Function) -> Function:
        add(Formula(lambda call: function(*call.arguments), category, yields_to_inner), *names)
        return function

    return register


@dataclass(frozen=True)
class Formulas:
    """The formulas that one analysis uses."""

    declared: Mapping[str, Formula]
    """The user's own. They come before ours."""

    def get(self, name: str) -> Formula | None:
        return self.declared.get(name) or _BY_NAME.get(name) or _by_pattern(name)


@lru_cache(maxsize=2**16)
def _by_pattern(name: str) -> Formula | None:
    patterns, formulas = _patterns()
    if found := patterns.match(name):
        return formulas[(found.lastindex or 0) - 1]
    return UNMODELLED if may_do_arithmetic(name) else None


def work_of(
    formulas: Formulas,
    category: str,
    name: str,
    dims: str | None,
    types: str | None,
    values: str | None,
    strides: str | None,
    attributes: str | None,
    data: str | None,
    lengths: Lengths | None,
) -> Work:
    """The work of one event. An operator without a formula has 0 FLOPs and no category."""
    known = formulas.get(name)

    def work() -> Work:
        if category == "region":
            return _declared(**from_attributes(attributes))
        if dims is None and (not known or known.needs_shapes):
            return unknown(reasons.NO_SHAPES)._replace(category=known.category) if known else Work()
        arguments = parse_arguments(dims or "[]", types, values, strides)
        call = _with_data(Call(name, arguments, from_attributes(attributes), from_attributes(data), lengths))
        tensors = [tensor for tensor in tensors_in(arguments) if tensor.shape]
        found = _applied(known, call) if known else _memory_bound(call)
        return found._replace(
            bytes=None if tensors and tensors[0].dtype == "unknown" else found.bytes,
            shape=found.shape or shape_text(*(tensor.shape for tensor in tensors[:4])) or None,
            dtype=found.dtype or (tensors[0].dtype if tensors else None),
        )

    return _if_readable(work, known.category if known else "other" if category == "region" else None)


def work_of_call(known: Formula, call: Call) -> Work:
    """For a call whose arguments were seen, not read from a trace."""
    return _if_readable(lambda: _applied(known, _with_data(call)), known.category)


def _memory_bound(call: Call) -> Work:
    elements = elements_in_list(call.arguments, call.attributes)
    return Work(bytes=memory_traffic(call.name, call.arguments), elements=elements and operator.index(elements))


def _applied(known: Formula, call: Call) -> Work:
    if (work := known.work(call)).flops < 0:
        raise ValueError("negative work")
    return work if work.category else work._replace(category=known.category)


def _with_data(call: Call) -> Call:
    if not call.data:
        return call
    arguments = list(call.arguments)
    for position in map(int, filter(str.isdecimal, call.data)):
        values = tuple(map(operator.index, call.data[str(position)]))
        arguments[position] = arguments[position]._replace(data=values)
    return call._replace(arguments=arguments)


def _if_readable(work: Callable[[], Work], category: Category | None) -> Work:
    try:
        return work()
    except NotRecordedError:
        reason = reasons.NO_ARGUMENTS
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError):
        reason = reasons.UNREADABLE
    return unknown(reason)._replace(category=category) if category else Work()


def _declared(
    flops: int = 0, bytes: int | None = None, precision: Precision | None = None, unit: Unit | None = None, **_: object
) -> Work:
    size = None if bytes is None else operator.index(bytes)
    return Work(operator.index(flops), "declared", category="other", bytes=size, precision=precision, unit=unit)
