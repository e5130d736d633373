"""Follows the capture and the replays of each CUDA graph, and the steps that they make."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, WeakSet

import torch

from torchflops.capture.observers.observer import Observer, never_compiled
from torchflops.capture.steps.finder import StepFinder
from torchflops.capture.window import OPTIMIZER

Known = TypeVar("Known")


def follow_graphs(
    observer: Observer,
    steps: StepFinder,
    on_capture: Callable[[ExitStack], Known],
    on_replay: Callable[[Known | None], Callable[[], None] | None],
) -> None:
    """`on_capture`'s argument is closed when the capture ends.

    `on_replay` gets what it returned, or None if the capture was not seen, and may give something to call afterwards.
    """
    graph_type, capture = torch.cuda.CUDAGraph, ExitStack()
    begin, end, replay = graph_type.capture_begin, graph_type.capture_end, graph_type.replay
    graphs: WeakKeyDictionary[Any, Known] = WeakKeyDictionary()
    with_optimizer: WeakSet[Any] = WeakSet()

    @observer.guarded
    def start_capture(graph: Any) -> None:
        @capture.callback
        def finish() -> None:
            steps.capturing = False
            (with_optimizer.add if steps.captured_optimizer else with_optimizer.discard)(graph)

        steps.capturing, steps.captured_optimizer = True, False
        graphs[graph] = on_capture(capture)

    def end_capture() -> None:
        try:
            capture.close()
        except Exception as error:
            observer.step_aside(error)

    @observer.guarded
    def before_replay(graph: Any, afterwards: list[Callable[[], None] | None]) -> None:
        steps.on_replay(graph)
        afterwards.append(on_replay(graphs.get(graph)))
        if graph in with_optimizer:
            afterwards.append(lambda: steps.advance(OPTIMIZER))

    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
        start_capture(graph)
        try:
            begin(graph, *args, **kwargs)
        except BaseException:
            end_capture()
            raise

    def capture_end(graph: Any, *args: Any, **kwargs: Any) -> None:
        try:
            end(graph, *args, **kwargs)
        finally:
            end_capture()

    def followed_replay(graph: Any) -> None:
        afterwards: list[Callable[[], None] | None] = []
        before_replay(graph, afterwards)
        try:
            replay(graph)
        finally:
            for each in filter(None, afterwards):
                observer.guarded(each)()

    observer.patch(graph_type, "capture_begin", never_compiled(capture_begin))
    observer.patch(graph_type, "capture_end", never_compiled(capture_end))
    observer.patch(graph_type, "replay", never_compiled(followed_replay))
