"""`torchflops.TrainerMeter`."""

import sys
from typing import Any

from transformers.trainer_callback import CallbackHandler, TrainerCallback

from torchflops.metering.callback import Callback


class TrainerMeter(Callback, TrainerCallback):  # type: ignore[misc]
    """Adds FLOPs, TFLOP/s, MFU and tokens/s to all that transformers' Trainer logs. It takes a Meter's options."""

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        # Trainer puts its loggers before the user's callbacks, and tells a callback of neither.
        handler = sys._getframe(1).f_locals.get("self")
        if isinstance(handler, CallbackHandler):
            handler.callbacks = sorted(handler.callbacks, key=lambda each: each is not self)
        self.meter.restart()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.meter.step()

    def on_evaluate(self, *_: Any, **__: Any) -> None:
        self.meter.end_evaluation()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if logs and "loss" in logs:
            logs.update(figures := self.meter.take_figures())
            state.log_history[-1].update(figures)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.meter.close()
