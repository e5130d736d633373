"""Finds evaluation passes, and tells them from the other calls without gradients that training makes."""

from collections.abc import Callable

import torch

from torchflops.capture.steps.series import Stamp, StepSeries
from torchflops.capture.steps.workload import Workload


def is_in_function_forward() -> bool:
    """Of an autograd.Function, as under a reentrant checkpoint. Only that, and inference, turn forward mode off."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


class Evaluations:
    """Each batch is a step of `series`. Its time and its work are taken out of the training step around it."""

    def __init__(
        self, series: StepSeries, workload: Workload, stamp: Callable[[], Stamp | None], is_apart: Callable[[], bool]
    ) -> None:
        """Only an optimizer's steps leave an evaluation out. Any other step keeps its work."""
        self.series = series
        self.pauses: list[Stamp | None] = []
        """The start and the end of each pass in this training step."""
        self._workload, self._stamp, self._is_apart = workload, stamp, is_apart
        self._training_work, self._batch_work = (0, 0), (0, 0)
        self._pass_began: Stamp | None = None
        self._returned: Stamp | None = None
        self._in_batch: set[int] = set()
        self._doubtful: set[int] = set()
        """Routine calls, as of a teacher, since the last evaluating one. They may belong to either."""
        self._unusual: set[int] = set()
        self._routine: set[int] | None = None
        self._mode_with_gradients: dict[int, bool] = {}
        self._has_gradients = False

    @property
    def is_evaluating(self) -> bool | None:
        """Of the latest call. None: it is if an evaluating one comes before any with gradients."""
        return None if self._doubtful else bool(self._in_batch)

    def on_call(self, callee: int, training: bool = True, is_trained: Callable[[], bool] = bool) -> None:
        """For each call that no module makes. `training` is a module's own flag."""
        gradients = torch.is_grad_enabled() or is_in_function_forward()
        usual_mode = self._mode_with_gradients.get(callee)
        is_switched = not training and (usual_mode or (usual_mode is None and not gradients and is_trained()))
        is_new = self._routine is not None and callee not in self._routine
        if not (training and gradients):
            self._unusual.add(callee)
        if gradients and not (is_switched and is_new):
            self._mode_with_gradients[callee] = training
            self.end_pass()
            return
        self._has_gradients = gradients
        if is_switched or is_new or callee in self._doubtful:
            self._evaluate(callee, doubtful=not (is_switched or is_new))
        elif self._in_batch:
            self._doubt(callee)

    def on_return(self) -> None:
        if self._in_batch and not self._doubtful:
            self._returned = self._stamp()

    def on_backward(self) -> bool:
        """Whether the open pass turns out to be training, as when an attack is made on a model in eval mode."""
        if was_training := bool(self._in_batch) and self._has_gradients:
            self._workload.join(self._training_work)
            self._in_batch, self._doubtful = set(), set()
        return was_training

    def end_pass(self) -> None:
        """It ended when its last call returned: what followed, such as loading a batch, belongs to training."""
        if self._in_batch:
            if not self._doubtful:
                self._doubt(0)
            self.series.end_step(self._batch_work, self._returned, mark=False)
            self._workload.join(self._training_work)
            self.pauses += self._pass_began, self._returned
            self._in_batch, self._doubtful = set(), set()

    def end_training_step(self) -> None:
        self._routine, self._unusual = self._unusual, set()

    def _evaluate(self, callee: int, doubtful: bool) -> None:
        if self._doubtful:
            self._workload.join(self._batch_work)
            self._doubtful = set()
        if doubtful:
            self._doubt(callee)
            return
        if callee in self._in_batch:
            self.series.end_step(self._take(), self._stamp())
            self._in_batch = set()
        elif not self._in_batch:
            self._training_work = self._take()
            self._pass_began = self.series.began = self._stamp()
        if not self._in_batch:
            self.series.mark_start()
        self._in_batch.add(callee)

    def _doubt(self, callee: int) -> None:
        if not self._doubtful:
            self._batch_work = self._take()
            self.series.mark_end()
        self._doubtful.add(callee)

    def _take(self) -> tuple[int, int]:
        return self._workload.take() if self._is_apart() else (0, 0)
