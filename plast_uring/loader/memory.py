"""How much memory a loader reads ahead into. docs/configuration.md gives the same rules to users."""

from collections.abc import Sequence

from ..config import DEFAULT_RING_BYTES, Config
from ..deliver import Delivery, GpuDelivery, Output, Target, table_bytes
from ..engine import PAGE, Ring
from ..formats import Layout
from ..order import Schedule

MAX_TURN_ROWS = 2**17  # bounds the memory for extents, where a chunk is one turn of a block shuffle or is made of views
_MAX_GROWTH = 8
_AHEAD_STEPS = 16
_AHEAD_BYTES = 16 * 2**20


def steps_read_together(schedule: Schedule) -> int:
    """How many steps a slot should hold, so that each block of a block shuffle is one read."""
    return schedule.steps_per_turn if schedule.steps_per_turn * schedule.batch_size <= MAX_TURN_ROWS else 1


def ring_bytes(layouts: Sequence[Layout], schedule: Schedule, output: Output, config: Config) -> int:
    """The bytes of ring that the tokens of these shards need. `allocate` adds room for masks and tables."""
    if any(layout.is_remote for layout in layouts):  # what is fetched ahead follows what is planned
        return max(config.ring_size, config.fetch_ahead)
    if config.ring_size < DEFAULT_RING_BYTES or not any(layout.in_place for layout in layouts):
        return config.ring_size  # whoever lowered it wants a limit
    # A block is one read only if its turn fits a slot. There are two of those, and an eighth of the ring is staging.
    needed = 2 * (steps_read_together(schedule) * schedule.batch_size * output.row_bytes + 4 * PAGE) * 8 // 7
    return needed if config.ring_size < needed <= _MAX_GROWTH * config.ring_size else config.ring_size


def allocate(size: int, output: Output, target: Target, batch_size: int, readers: int | str) -> tuple[Delivery, Ring]:
    """Allocate a ring with `size` bytes for tokens, and the `Delivery` that makes batches from it."""
    batch_bytes = batch_size * output.slot_row_bytes
    size = size * output.slot_row_bytes // output.row_bytes  # loss masks come on top, and use little of their room
    if target.gpu is None:
        delivery = Delivery(output, target)
    else:
        delivery = GpuDelivery(output, target, batch_size)
        # The tables come on top, so that as many tokens are read ahead. Little of their room is ever used.
        table = table_bytes(output, batch_size)
        size, batch_bytes = size + size * min(table, 2 * batch_bytes) // batch_bytes, batch_bytes + table
    return delivery, Ring(size, batch_bytes, delivery.allocate, readers if isinstance(readers, int) else 1)


def ring_for_one_step(size: int, output: Output, batch_size: int) -> Ring:
    batch_bytes = batch_size * output.slot_row_bytes
    return Ring(min(size, 8 * batch_bytes), batch_bytes)


def steps_made_ahead(output: Output, target: Target, batch_size: int) -> int:
    """How many batches may be made on the host before they are asked for."""
    batch_bytes = max(1, len(output.patterns)) * batch_size * output.seq_len * output.dtype.itemsize
    return 0 if target.gpu is not None else min(_AHEAD_STEPS, max(1, _AHEAD_BYTES // batch_bytes))
