"""The backward pass of attention does twice the model FLOPs of its forward, so it need not be watched."""

import re
from functools import cache

from torchflops.metering.calls import Call
from torchflops.metering.log import Log

GRADIENTS = "the backward operators of attention"
"""They rest together, since a mask may make torch choose another."""


@cache
def is_gradient(operator: str) -> bool:
    return bool(re.match(r"(aten::\w*attention|flash_attn)[\w:]*(backward|bwd)", operator))


class Gradients:
    """Which of a step's attention calls had a backward pass."""

    def __init__(self, log: Log) -> None:
        self._pairs: list[tuple[int, int]] = []
        """A forward call's number among all, and the segment of its backward."""
        forwards = _forwards(log)
        self._segments = [log.others[at][1] for at, _ in forwards]
        waiting = {number: call for number, (at, call) in enumerate(forwards) if log.others[at][2] != "no gradients"}
        self.are_paired = False
        for position, (call, segment, _, _) in enumerate(log.others):
            if isinstance(call, Call) and is_gradient(call.name):
                flops = call.work.flops - call.work.recomputed_flops
                fitting = [
                    n for n, each in waiting.items() if forwards[n][0] < position and 2 * each.work.flops == flops
                ]
                if not (flops and fitting):
                    return
                del waiting[fitting[-1]]
                self._pairs.append((fitting[-1], segment))
        self.are_paired = bool(self._pairs)

    def add_to(self, log: Log) -> bool:
        """For the segments that have run. False if the forward calls were not those of the step that it knows."""
        forwards, ran = _forwards(log), len(log.segments)
        if [log.others[at][1] for at, _ in forwards] != [each for each in self._segments if each < ran]:
            return False
        for number, segment in self._pairs:
            if segment < ran:
                position, call = forwards[number]
                if reading := log.readings.get(position):
                    log.readings |= dict.fromkeys((len(log.others), len(log.others) + 1), reading)
                log.others += [(call, segment, "backward", None)] * 2
        return True


def _forwards(log: Log) -> list[tuple[int, Call]]:
    """With their positions. Inductor's templates are not operators."""
    return [
        (position, call)
        for position, (call, _, _, _) in enumerate(log.others)
        if isinstance(call, Call)
        and call.work.category == "attention"
        and "::" in call.name
        and not is_gradient(call.name)
    ]
