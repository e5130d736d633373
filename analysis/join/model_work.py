"""MFU's numerator: the forward and backward passes, done once."""

import numpy as np

from torchflops.analysis.join.context import Context
from torchflops.analysis.join.tables import Launches
from torchflops.columns import NONE, Array, Groups
from torchflops.trace.events import Events
from torchflops.trace.spans import Spans


def model_flops(events: Events, context: Context, table: Launches, places: Array) -> Array:
    left_out = table.phase.isin("optimizer")
    if (backward := table.phase.isin("backward")).any():
        left_out |= _evaluates_while_training(events, context, table, places, backward)
    return np.where(left_out, 0, table.flops - table.recomputed_flops)


def _evaluates_while_training(
    events: Events, context: Context, table: Launches, places: Array, backward: Array
) -> Array:
    """Work outside the training pass that `record` took for an evaluation, or that some other step does without."""
    steps = Groups.of(table.step)
    trains = steps.max(backward) & ~table.step[steps.first].isin(None)
    plain = table.has_flops & table.phase.isin("forward") & trains[steps.ids]
    plain &= ~context.with_gradients(np.where(plain, places, NONE))
    if plain.any():
        plain &= ~context.in_training_call(np.where(plain, places, NONE))
    if steps.max(plain)[trains].all():
        plain &= (
            Spans(events, events.category.isin("evaluation")).around(np.where(plain, table.host_call, NONE)) != NONE
        )
    evaluating: Array = plain
    return evaluating
