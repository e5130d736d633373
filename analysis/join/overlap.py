"""Busy time where streams or threads overlap, and the idle time between."""

import numpy as np

from torchflops.columns import Array, Groups, indices


def busy_shares(start: Array, duration: Array, device: Array, priority: Array) -> Array:
    """Each row's part of its device's busy time, so that the parts add up to the union of the intervals.

    An instant goes in equal parts to the running rows of the highest priority. So a collective, which has a
    lower one than compute, keeps just the time that compute did not hide. Rows are in order of start.
    """
    shares = duration.astype(np.float64)
    for rows in Groups.of(device).rows():
        begin, end = start[rows], start[rows] + duration[rows]
        apart = np.concatenate([[True], begin[1:] >= np.maximum.accumulate(end)[:-1], [True]])
        if not len(overlapping := indices(~(apart[:-1] & apart[1:]))):
            continue
        rows, begin, end = rows[overlapping], begin[overlapping], end[overlapping]
        edges, positions = np.unique(np.concatenate([begin, end]), return_inverse=True)
        first, last = np.split(positions, 2)
        unclaimed = np.diff(edges).astype(np.float64)
        for level in range(priority.max(), -1, -1):
            own = indices(priority[rows] == level)
            change = np.bincount(first[own], minlength=len(edges)) - np.bincount(last[own], minlength=len(edges))
            running = np.cumsum(change)[:-1]
            earned = np.concatenate([[0.0], np.cumsum(np.where(running > 0, unclaimed / np.maximum(running, 1), 0))])
            shares[rows[own]] = earned[last[own]] - earned[first[own]]
            unclaimed[running > 0] = 0
    return shares


def idle_before(start: Array, duration: Array, device: Array) -> Array:
    """How long each row's device had been idle when it began."""
    idle = np.zeros(len(start), np.int64)
    for rows in Groups.of(device).rows():
        idle[rows[1:]] = (start[rows[1:]] - np.maximum.accumulate(start[rows] + duration[rows])[:-1]).clip(0)
    return idle
