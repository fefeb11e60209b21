"""Packing the right side of a product as the plan runs, where it isn't a constant."""

from opserve.kernels.cpu.convolution import PANEL, Filters
from opserve.kernels.cpu.views import View
from opserve.runtime.lowering import Lowering


def pack_at_run_time(plan: Lowering, weights: View) -> Filters:
    """From (groups, any axes of taps, channels, filters). What pads the last panel is never stored."""
    groups, *depth, filters = weights.shape
    packed, last = View.empty((groups, -(-filters // PANEL), *depth, PANEL)), len(depth) + 1
    whole, rest = filters // PANEL, filters % PANEL
    for first, panels, width in (0, whole, PANEL), (whole, 1, rest):
        if 0 not in (panels, width, weights.size):
            part = weights.sliced(last, first * PANEL, panels * width).reshaped(
                (groups, *depth, panels, width)
            )
            assert part is not None  # splitting an axis never needs a copy
            room = packed.sliced(1, first, panels).sliced(last + 1, 0, width)
            plan.copy(part.transposed(0, last, *range(1, last), last + 1), room)
    return Filters.around(packed.address, groups, depth[-1], filters)
