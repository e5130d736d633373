"""Sees each call of an operator that may do dense arithmetic, with its real arguments."""

import re
import sys
from collections.abc import Callable, Collection
from functools import cache, partial
from threading import get_ident
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunction, _current_graph_task_id

from torchflops.analysis.formulas.classes import is_unknown_library_operator
from torchflops.analysis.formulas.declared import registered_formulas
from torchflops.capture.data.arguments import DEPEND_ON_DATA, read_arguments
from torchflops.capture.dense import is_dense
from torchflops.capture.observers.compiler import EagerOnly
from torchflops.capture.observers.dispatch import Interceptor, Kernel, can_take, handle_of, later_keys, takes_tensors
from torchflops.capture.observers.observer import Span, never_compiled
from torchflops.metering.attention import GRADIENTS, is_gradient
from torchflops.metering.calls import Call, Calls, call_of, device_of, signature
from torchflops.metering.journal import LONGEST_LOG, Journal
from torchflops.metering.scrutiny import programs_frame, scrutinise

_ONLY_CALLS_ANOTHER = re.compile(
    r"aten::(convolution|_scaled_dot_product_(cudnn|efficient|flash)_attention(_backward)?)$"
)
# What layers do with their weights. Batched products are mostly attention, whose sizes a module's input does not give.
_REUSABLE = ("aten::mm", "aten::addmm", "aten::_convolution", "aten::convolution_backward")
_INSIDE_A_CONVOLUTION = ("aten::cudnn_convolution", "aten::mkldnn_convolution", "aten::miopen_convolution")
_PRODUCTS = {f"aten::{name}{overload}" for name in ("mm", "addmm", "bmm") for overload in ("", ".out")}


_Route = tuple[Any, int]
"""The keys to go on with, and those as a number, which is 0 where nothing is computed."""


class Operators:
    def __init__(self, journal: Journal, calls: Calls, eager: EagerOnly) -> None:
        self._journal, self._calls, self._eager = journal, calls, eager
        self._observer, self._interceptor = journal.observer, Interceptor(journal.observer)
        self._taken: dict[str, Callable[[Kernel], Kernel]] = {}
        self._considered, self._resting = set[str](), set[str]()
        self._routes: dict[int, _Route] = {}
        self._modules = 0
        journal.rest = self.rest
        self.find_new()
        self._observer.before(torch._ops, "_get_packet", self._on_first_use)

    def find_new(self) -> None:
        """A library's backward operators may never be called from Python."""
        if self._modules != len(sys.modules):
            self._modules, names = len(sys.modules), set(torch._C._dispatch_get_all_op_names())
            self._consider(names - self._considered)

    def rest(self, operators: Collection[str]) -> None:
        """Stops watching these, with all their overloads, and watches all others."""
        operators = {*operators, *_INSIDE_A_CONVOLUTION * ("aten::_convolution" in operators)}
        wanted = {name for name in self._taken if name.partition(".")[0] in operators} if operators else set()
        wanted.update(filter(is_gradient, self._taken) if GRADIENTS in operators else ())
        for name in wanted - self._resting:
            self._interceptor.release(name)
        for name in self._resting - wanted if self._observer.active else ():
            self._interceptor.take(name, self._taken[name])
        self._resting = wanted

    def _on_first_use(self, packet: str, _: object) -> None:
        if not packet.startswith("aten::"):
            overloads = torch._C._jit_get_operation(packet)[1] or ()
            self._consider({f"{packet}.{each}".removesuffix(".") for each in overloads})

    def _consider(self, names: set[str]) -> None:
        self._considered |= names
        formulas = registered_formulas()
        for name in names - self._taken.keys():
            packet = name.partition(".")[0]
            may_compute = formulas.get(packet) or is_dense(packet) or is_unknown_library_operator(packet)
            if may_compute and not _ONLY_CALLS_ANOTHER.match(packet) and can_take(name) and takes_tensors(name):
                self._taken[name] = partial(self._kernel_for, name)
                self._interceptor.take(name, self._taken[name])

    def _kernel_for(self, name: str, proceed: Kernel) -> Kernel:
        journal, observer, calls, routes = self._journal, self._observer, self._calls, self._routes
        owners, is_reusable = journal.owners, name.partition(".")[0] in _REUSABLE
        key_of = _product_key if name in _PRODUCTS else _any_key

        @never_compiled
        def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
            call: Call | None = None
            span: Span | None = None
            try:
                later, backend = routes.get(keys.raw_repr()) or self._route_for(keys)
                if (owners or journal.has_compiled) and self._is_ignored():
                    span = journal.running(None) if journal.drain else None
                elif backend and observer.active:
                    with DisableTorchFunction():
                        key = name, backend, key_of(args, kwargs)
                        call = calls.get(key) or calls.learn(key, _call_of(name, args, kwargs))
                        if journal.drain or not call.is_simple:
                            call, span = self._begin(name, call, args, kwargs)
            except Exception as error:
                observer.step_aside(error)
                later, call = keys & later_keys(), None
            if span:
                with span:
                    result = proceed(later, *args, **kwargs)
            elif call:  # most calls, so they have a short way
                owners.add(thread := get_ident())
                try:
                    result = proceed(later, *args, **kwargs)
                finally:
                    owners.discard(thread)
            else:
                return proceed(later, *args, **kwargs)
            try:
                if call and is_reusable:
                    self._add_product(call)
                elif call:
                    journal.add(call)
            except Exception as error:
                observer.step_aside(error)
            return result

        return kernel

    def _begin(self, name: str, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Call | None, Span]:
        """The span, and the call if that does not add it."""
        journal = self._journal
        if call.is_simple:
            return call, journal.running(None)
        names = [each for each, _ in _defaults(name)]
        reading = read_arguments(journal.readings, names, args, kwargs) if name in DEPEND_ON_DATA else None
        call.is_simple = not reading and call.work.basis not in ("unknown", "upper_bound")
        if call.is_simple:
            return call, journal.running(None)
        return None, journal.running(call, call.yields and not reading, reading)

    def _add_product(self, call: Call) -> None:
        journal = self._journal
        (log := journal.log).products.append(journal.entry(call))
        if log.scrutiny:
            scrutinise(log, call, self._eager.in_compiled_call, journal.runs_compiled_graph)
        if len(log.products) > LONGEST_LOG:
            journal.shorten()

    def _route_for(self, keys: Any) -> _Route:
        later = keys & later_keys()
        route = self._routes[keys.raw_repr()] = later, 0 if keys.has(torch._C.DispatchKey.Meta) else later.raw_repr()
        return route

    def _is_ignored(self) -> bool:
        """An operator may hand products to its pool, whose threads have no Python frames and no backward pass."""
        journal = self._journal
        return journal.is_ignored() or bool(journal.owners and _current_graph_task_id() == -1 and not programs_frame())


def _product_key(args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    a, b = args[-2:]
    try:
        return a.shape, a.stride(), b.shape, b.stride(), a.dtype, a.get_device(), kwargs.get("alpha")
    except RuntimeError:  # sparse or nested
        return signature(args)


def _any_key(args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    """Only the first argument is taken whole."""
    values = (*args, *kwargs.values())
    try:
        rest = [each.shape if type(each) is Tensor else signature(each) for each in values[1:]]
    except RuntimeError:
        rest = [signature(values)]
    return signature(values[0]), *kwargs, *rest


def _call_of(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    """torch leaves out the arguments that have their default."""
    rest = [kwargs.get(name, default) for name, default in _defaults(name)[len(args) :]]
    return call_of(name.partition(".")[0], device_of(args), [*args, *rest])


@cache
def _defaults(name: str) -> list[tuple[str, Any]]:
    return [(each.name, each.default_value) for each in handle_of(name).schema().arguments]
