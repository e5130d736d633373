"""Cuts the program's run into segments: at its outermost calls, its backward passes, its optimizers and its graphs."""

from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunction
from torch.nn import Parameter

from torchflops.capture.observers.compiler import EagerOnly
from torchflops.capture.observers.graphs import follow_graphs
from torchflops.capture.observers.modules import follow_modules
from torchflops.capture.observers.observer import Span
from torchflops.capture.observers.optimizers import watch_optimizers
from torchflops.capture.steps.finder import StepFinder
from torchflops.capture.steps.module_names import has_any_weights
from torchflops.capture.steps.workload import first_tensors
from torchflops.metering.calls import signature
from torchflops.metering.journal import Ending, Journal
from torchflops.metering.log import BETWEEN, Graph, Segment
from torchflops.metering.tokens import tokens_in

_UNSEEN_GRAPH = "a CUDA graph was captured before the meter started; start the meter first"
_MOST_MODELS = 4096
_UPDATED = Segment("updated")


class _Model(NamedTuple):
    module: ref[nn.Module]
    has_weights: bool
    layers: list[ref[nn.Module]]
    """Those with weights. A weight itself must have no weak reference, or torch refuses to swap it."""

    def weights(self) -> list[Tensor]:
        found = [each for layer in self.layers if (alive := layer()) is not None for each in alive._parameters.values()]
        return [each for each in found if each is not None]


class Program:
    def __init__(
        self,
        journal: Journal,
        eager: EagerOnly,
        steps: StepFinder,
        on_backward: Callable[[], None],
        on_return: Callable[[], None],
    ) -> None:
        self._journal, self._steps, self._on_backward, self._on_return = journal, steps, on_backward, on_return
        self._observer = observer = journal.observer
        self._models: dict[int, _Model] = {}
        self._called: dict[int, _Model] = {}
        """The models that have run since the last backward pass."""
        self._compiled_was_outermost = False
        self._outermost = Ending(observer, self._after_outermost)
        eager.watch(observer, self._on_compiled_call, self._after_compiled_call)
        follow_modules(observer, eager, self._module_callback())
        watch_optimizers(observer, eager, self._on_optimizer)
        follow_graphs(observer, steps, self._on_capture, self._on_replay)
        observer.around(torch.autograd, "_engine_run_backward", self._on_backward_pass)

    def _module_callback(self) -> Callable[..., Span | None]:
        journal, nesting, observer = self._journal, self._steps.nesting, self._observer

        def on_module(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Span | None:
            """For every module call, so it must be quick."""
            try:
                if not nesting.inside and self._steps.is_outermost():
                    return self._on_outermost(module, args, kwargs)
                if weights := module._parameters:
                    weight = weights["weight"] if "weight" in weights else None  # noqa: SIM401 (TorchScript has no get)
                    layer = id(module) + (weight.numel() if type(weight) is Parameter else 0)
                    if len(args) == 1 and not kwargs and type(args[0]) is Tensor:
                        journal.note((layer, args[0].numel()))
                    else:
                        journal.note((layer, _sizes([*args, *kwargs.values()])))
            except Exception as error:
                observer.step_aside(error)
            return None

        return on_module

    def _on_outermost(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Span | None:
        steps, inputs = self._steps, [*args, *kwargs.values()]
        if not ((model := self._models.get(id(module))) and model.module() is module):
            model = self._learn(module)
        if not model.has_weights:
            steps.on_weightless(module, inputs)
            return None
        steps.on_model(module, inputs)
        self._called[id(module)] = model
        with DisableTorchFunction():
            trained = [each.requires_grad for each in model.weights()]
        self._begin("module", id(module), args, kwargs, module.training, trained)
        steps.nesting.inside = True
        return self._outermost

    def _learn(self, module: nn.Module) -> _Model:
        if len(self._models) > _MOST_MODELS:
            self._models, self._called = {}, {}
        layers = [ref(each) for each in module.modules() if each._parameters]
        model = self._models[id(module)] = _Model(ref(module), has_any_weights(module), layers)
        return model

    def _begin(self, kind: Any, callee: int, args: tuple[Any, ...], kwargs: dict[str, Any], *more: object) -> None:
        journal, evaluating, gradients = self._journal, self._steps.evaluations.is_evaluating, torch.is_grad_enabled()
        with DisableTorchFunction():
            tensors = first_tensors([*args, *kwargs.values()])
            given = callee, gradients, [each.requires_grad for each in tensors], *more
            journal.begin(Segment(kind, given, evaluating, list(map(signature, tensors))))
        if tokens := tokens_in(args, kwargs):
            journal.log.add_tokens(callee, None if evaluating else gradients, tokens)

    def _after_outermost(self, _: bool) -> None:
        self._steps.nesting.inside = False
        self._returned()

    def _returned(self) -> None:
        self._journal.begin(BETWEEN)
        self._steps.evaluations.on_return()
        self._on_return()

    def _on_compiled_call(self, function: int, frame: FrameType) -> None:
        self._journal.has_compiled = True
        self._compiled_was_outermost = self._steps.is_outermost()
        if self._compiled_was_outermost:
            args, kwargs = (given := frame.f_locals).get("args", ()), given.get("kwargs", {})
            self._steps.on_compiled_call(function, [*args, *kwargs.values()])
            self._begin("compiled", function, args, kwargs)

    def _after_compiled_call(self) -> None:
        if self._compiled_was_outermost and self._steps.is_outermost():
            self._returned()

    def _on_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        if torch._C._current_graph_task_id() == -1:  # or else it is fused into the backward pass
            self._journal.begin(_UPDATED)
        self._steps.on_optimizer(optimizer)

    def _on_backward_pass(self, roots: Any, *args: Any, **kwargs: Any) -> Span | None:
        journal = self._journal
        if torch._C._current_graph_task_id() != -1 or journal.is_compiling():
            return None
        if self._steps.evaluations.on_backward():
            journal.log.retract_evaluation()
        around, is_outermost = journal.log.segments[-1], not self._steps.nesting.inside
        journal.begin(Segment("backward", [_identity(each) for group in args[3:4] for each in group]))
        journal.reuse.before_backward(roots, journal.log)
        self._on_backward()

        def end(_: bool) -> None:
            journal.note((self._weights_reached(), None))
            journal.begin(BETWEEN if is_outermost else around)
            self._on_return()

        return Ending(self._observer, end)

    def _weights_reached(self) -> int:
        """As one number. A loss that takes another head of the model shows nowhere else."""
        called, self._called = self._called, {}
        with DisableTorchFunction():
            return hash(tuple([w.is_leaf and w.grad is None for each in called.values() for w in each.weights()]))

    def _on_capture(self, capture: ExitStack) -> Graph:
        capture.enter_context(self._journal.capturing(graph := Graph()))
        return graph

    def _on_replay(self, graph: Graph | None) -> Callable[[], None] | None:
        journal = self._journal
        if not graph or graph.log.spoiled:
            journal.log.spoiled = graph.log.spoiled if graph else _UNSEEN_GRAPH
            return None
        if journal.is_ignored():
            return None
        if is_outermost := journal.log.segments[-1].kind in ("between", "updated"):
            journal.begin(Segment("replay", id(graph)))
        for gradients, tokens in graph.log.tokens.items():
            journal.log.add_tokens(id(graph), gradients, tokens)
        readings = journal.readings.read_deferred(graph.read_before)

        def after() -> None:
            readings.extend(journal.readings.read_deferred(graph.read_after))
            journal.add(graph, {each.site: each for each in readings})
            if is_outermost:
                self._returned()

        return after


def _sizes(inputs: list[object]) -> list[object]:
    with DisableTorchFunction():
        return list(map(signature, first_tensors(inputs)))


def _identity(differentiated: object) -> object:
    """Of what a backward pass is asked for. Only a weight is the same object in the next step."""
    return id(differentiated) if type(differentiated) is Parameter else None
