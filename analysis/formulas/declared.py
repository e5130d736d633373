"""The user's own formulas."""

from collections.abc import Callable
from typing import Any, overload

from torchflops.analysis.formulas.arguments import PRECISION_OF_DTYPE, NotRecordedError, tensors_in
from torchflops.analysis.formulas.registry import Call, Formula, Formulas, Function
from torchflops.analysis.formulas.work import Work
from torchflops.errors import TorchflopsError
from torchflops.names import check_precision, check_unit, declared_count

_registered: dict[str, Formula] = {}


def registered_formulas() -> Formulas:
    """Ours, and the user's as they stand now. An analysis keeps these, and takes them to its workers."""
    return Formulas(dict(_registered))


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
    ran_in = check_precision(precision) if precision else None
    ran_on = check_unit(unit) if unit else None

    def register(function: Function) -> Function:
        def count(call: Call) -> Work:
            try:
                flops = declared_count(function(*call.arguments))
            except NotRecordedError:
                raise
            except Exception as error:
                raise TorchflopsError(f"the formula for {name} failed on {call.arguments}: {error!r}") from error
            dtype = next((tensor.dtype for tensor in tensors_in(call.arguments)), None)
            return Work(flops, "declared", precision=ran_in or PRECISION_OF_DTYPE.get(dtype), unit=ran_on)

        _registered[name] = Formula(count, "other")
        return function

    return register(function) if function else register
