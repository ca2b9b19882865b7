"""Finding this process's data-parallel rank and world size."""

import os
import sys

from .. import arguments
from ..errors import ArgumentError

_TASK_COUNTS = ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE")
_TASK_RANKS = ("PMIX_RANK", "PALS_RANKID", "PMI_RANK")  # some launchers tell a task its number, and not the count
_REMEDY = "Pass both rank and world_size to the Loader."


def find_rank(rank: int | None, world_size: int | None, sharded: tuple[int, int] | None = None) -> tuple[int, int]:
    """Fill in what was left out. A wrong guess would repeat or skip data, so a doubtful case is an error."""
    if rank is not None:
        rank = arguments.integer("rank", rank)
    if world_size is not None:
        world_size = arguments.integer("world_size", world_size, 1, 2**31)
    if sharded is not None:
        if rank not in (None, sharded[0]) or world_size not in (None, sharded[1]):
            raise ArgumentError(
                f"the sharding that was passed as device makes this process rank {sharded[0]} of {sharded[1]}. Leave "
                "rank and world_size out."
            )
        return sharded
    if world_size == 1 and rank is None:
        rank = 0
    if rank is None or world_size is None:
        found_rank, found_size = _from_frameworks() or _from_environment() or _alone()
        if world_size not in (None, found_size):
            raise ArgumentError(f"world_size is {world_size}, but no rank was given or found for it. {_REMEDY}")
        if rank not in (None, found_rank):
            raise ArgumentError(f"rank is {rank}, but no world_size was given or found for it. {_REMEDY}")
        rank, world_size = found_rank, found_size
    if rank >= world_size:
        raise ArgumentError(f"rank must be below world_size ({world_size}), not {rank}")
    return rank, world_size


def check_unchanged(rank: int, world_size: int) -> None:
    """Raise if the rank that a loader found by itself has changed, as when torch.distributed was started later."""
    found = _from_frameworks()
    if found is not None and found != (rank, world_size):
        raise ArgumentError(
            f"the loader was made as rank {rank} of {world_size}, and this process has since become rank {found[0]} of "
            f"{found[1]}, so ranks would read the same data. Make it after the process group has started, or "
            "pass both rank and world_size."
        )


def _from_frameworks() -> tuple[int, int] | None:
    """Ask only the frameworks that are imported and started: asking must not start one."""
    torch = sys.modules.get("torch.distributed")
    if torch is not None and torch.is_available() and torch.is_initialized():
        return torch.get_rank(), torch.get_world_size()
    jax = sys.modules.get("jax")
    if jax is not None:
        backends = sys.modules["jax._src.xla_bridge"]
        distributed = sys.modules["jax._src.distributed"]
        # TPU pods have several processes without jax.distributed.
        if distributed.global_state.client is not None or (backends._backends and jax.process_count() > 1):
            return jax.process_index(), jax.process_count()
    return None


def _from_environment() -> tuple[int, int] | None:
    rank, world_size = _variable("RANK"), _variable("WORLD_SIZE")
    if rank is not None and world_size is not None:
        return rank, world_size
    if rank or (world_size or 1) > 1:
        raise ArgumentError(f"only one of RANK and WORLD_SIZE is set in the environment. {_REMEDY}")
    return None


def _alone() -> tuple[int, int]:
    for name in _TASK_COUNTS:
        if (tasks := _variable(name) or 1) > 1:
            raise ArgumentError(
                f"{name} shows {tasks} tasks, but no rank was found, so each would read the same data. {_REMEDY}"
            )
    for name in _TASK_RANKS:
        if task := _variable(name):
            raise ArgumentError(
                f"{name} shows that this is task {task} of several, but no world size was found, so each would read "
                f"the same data. {_REMEDY}"
            )
    return 0, 1


def _variable(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if text and not text.isdecimal():
        raise ArgumentError(f"{name} in the environment must be a whole number, not {text!r}. {_REMEDY}")
    return int(text) if text else None
