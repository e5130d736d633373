"""`torchflops.LightningMeter`."""

import sys
from importlib import import_module
from typing import Any

from torchflops.metering.callback import Callback
from torchflops.metering.tokens import tokens_in

# Lightning comes under two names, and each takes only its own callbacks.
_PACKAGES = [name for name in ("lightning.pytorch", "pytorch_lightning") if name in sys.modules]
_BASES: list[Any] = [import_module(name).Callback for name in _PACKAGES or ["lightning.pytorch"]]


class LightningMeter(Callback, *_BASES):  # type: ignore[misc]
    """Gives FLOPs, TFLOP/s, MFU and tokens/s to a Lightning Trainer's loggers. It takes a Meter's options."""

    _tokens = 0
    _is_accumulating = False

    def on_train_start(self, *_: Any) -> None:
        self._tokens, self._is_accumulating = 0, False
        self.meter.restart()

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, *_: Any, **__: Any) -> None:
        self._tokens += tokens_in([batch], {}) or 0
        self._is_accumulating = trainer.fit_loop._should_accumulate()
        if self._is_accumulating:
            return
        self.meter.step(self._tokens or None)
        self._tokens = 0
        if trainer._logger_connector.should_update_logs and (figures := self.meter.take_figures()):
            # `module.log` would copy each figure to the GPU, and wait for that.
            for logger in trainer.loggers:
                logger.log_metrics(figures, step=trainer.fit_loop.epoch_loop._batches_that_stepped)

    def on_validation_end(self, *_: Any) -> None:
        if not self._is_accumulating:
            self.meter.end_evaluation()

    def on_train_end(self, *_: Any) -> None:
        self.meter.close()

    def on_exception(self, *_: Any) -> None:
        self.meter.__exit__(Exception)
