"""Formulas looked up by operator name."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, overload

from torchflops.analysis import reasons
from torchflops.analysis.formulas.arguments import PRECISION_OF_DTYPE, NotRecordedError, parse_arguments, tensors_in
from torchflops.analysis.formulas.traffic import memory_traffic
from torchflops.analysis.formulas.work import Work, shape_text, unknown
from torchflops.errors import TorchflopsError
from torchflops.names import check_precision, check_unit
from torchflops.trace import from_attributes

Function = TypeVar("Function", bound=Callable[..., Any])


class Call(NamedTuple):
    name: str
    arguments: list[Any]
    attributes: dict[str, Any]


class Formula(NamedTuple):
    work: Callable[[Call], Work]
    category: str
    yields_to_inner: bool = False
    """A product gives way to the products inside it; other operators own whatever runs inside them."""


_BY_NAME: dict[str, Formula] = {}
_BY_PREFIX: dict[str, Formula] = {}
DECLARED: dict[str, Formula] = {}
"""The user's own formulas. They come before ours."""


def add(formula: Formula, *names: str) -> None:
    """A name without a namespace is aten's, and one that ends in `*` is a prefix."""
    for name in names:
        if name.endswith("*"):
            _BY_PREFIX[name[:-1]] = formula
        else:
            _BY_NAME[name if "::" in name else f"aten::{name}"] = formula


def formula(category: str, *names: str, yields_to_inner: bool = False) -> Callable[[Function], Function]:
    """Registers a function that takes the operator's own arguments, in order."""

    def register(function: Function) -> Function:
        add(Formula(lambda call: function(*call.arguments), category, yields_to_inner), *names)
        return function

    return register


def formula_for(name: str) -> Formula | None:
    exact = DECLARED.get(name) or _BY_NAME.get(name)
    return exact or next((each for start, each in _BY_PREFIX.items() if name.startswith(start)), None)


@overload
def register_formula(
    op: object, *, precision: str | None = None, unit: str | None = None
) -> Callable[[Function], Function]: ...
@overload
def register_formula(
    op: object, function: Function, *, precision: str | None = None, unit: str | None = None
) -> Function: ...
def register_formula(
    op: object, function: Callable[..., Any] | None = None, *, precision: str | None = None, unit: str | None = None
) -> Any:
    """Gives an operator a FLOP count; also a decorator.

    `op` is a name such as `"mylib::matmul"`, or the operator itself. The function takes the operator's arguments
    in order, with each tensor as an object that has `shape`, `dtype` and `numel`, and returns the FLOPs.
    """
    # A torch.ops overload, a torch.ops packet, and a torch.library.custom_op each keep the name elsewhere.
    packet = getattr(op, "overloadpacket", op)
    name = getattr(packet, "_qualified_op_name", None) or getattr(op, "_qualname", op)
    if not isinstance(name, str):
        raise TorchflopsError(f"register_formula needs an operator or its name, such as 'mylib::matmul', not {op!r}")
    precision, unit = precision and check_precision(precision), unit and check_unit(unit)

    def register(function: Function) -> Function:
        def count(call: Call) -> Work:
            try:
                flops = function(*call.arguments)
                flops = round(flops) if isinstance(flops, float) else operator.index(flops)
                if flops < 0:
                    raise ValueError(f"it returned {flops}")
            except NotRecordedError:
                raise
            except Exception as error:
                raise TorchflopsError(f"the formula for {name} failed on {call.arguments}: {error!r}") from error
            dtype = next((tensor.dtype for tensor in tensors_in(call.arguments)), None)
            return Work(flops, "declared", precision=precision or PRECISION_OF_DTYPE.get(dtype), unit=unit)

        DECLARED[name] = Formula(count, "other")
        return function

    return register(function) if function else register


def work_of(
    category: str,
    name: str,
    dims: str | None,
    types: str | None,
    values: str | None,
    strides: str | None,
    attributes: str | None,
) -> Work:
    """The work of one event. An operator without a formula has 0 FLOPs and no category."""
    known = formula_for(name)
    try:
        if category == "region":
            return _declared(**from_attributes(attributes))
        if dims is None:
            return unknown(reasons.NO_SHAPES)._replace(category=known.category) if known else Work()
        arguments = parse_arguments(dims, types, values, strides)
        work = known.work(Call(name, arguments, from_attributes(attributes))) if known else None
        if work and work.flops < 0:
            raise ValueError("negative work")
        tensors = [tensor for tensor in tensors_in(arguments) if tensor.shape]
        work = work or Work(bytes=memory_traffic(name, arguments))
        return work._replace(
            category=work.category or (known.category if known else None),
            shape=work.shape or shape_text(*(tensor.shape for tensor in tensors[:4])) or None,
            dtype=work.dtype or (tensors[0].dtype if tensors else None),
        )
    except NotRecordedError:
        reason = reasons.NO_ARGUMENTS
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError):
        reason = reasons.UNREADABLE
    if known or category == "region":
        return unknown(reason)._replace(category=known.category if known else "other")
    return Work()


def _declared(flops: int = 0, bytes: int | None = None, precision: str | None = None, unit: str | None = None) -> Work:
    size = None if bytes is None else operator.index(bytes)
    return Work(operator.index(flops), "declared", category="other", bytes=size, precision=precision, unit=unit)
