"""What `Loader` makes for a `TextStream`: lanes take the place of the order, the reader and the engine."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from .. import arguments
from ..config import resolve
from ..deliver import find_target
from ..errors import ArgumentError, ArgumentTypeError
from ..loader import ranks
from ..loader.loader import Loader
from ..loader.samples import PACKINGS
from ..loader.settings import Ids, choose_output
from ..order import Cursor, Schedule
from . import dealing, state
from .api import TextStream
from .notes import Notes
from .producer import Progress, TextPipeline

_OUTPUT_ARGUMENTS = ("output", "dtype", "mask_boundaries", "pad_id", "max_segments")


class TextLoader(Loader):
    """Takes `Loader`'s arguments. `_progress` says where it stands, and its cursor stays at the start."""

    _pipeline: TextPipeline  # type: ignore[assignment]

    def __init__(self, data: TextStream, **options: Any) -> None:
        bound = inspect.signature(Loader.__init__).bind(self, data, **options)
        bound.apply_defaults()
        given = bound.arguments
        seq_len = arguments.integer("seq_len", given["seq_len"], 1)
        batch_size = arguments.integer("batch_size", given["batch_size"], 1, 2**31)
        _check_order(given)
        if given["storage_options"] is not None:
            raise ArgumentError("the TextStream has already found its files. Pass storage_options to it instead.")
        self._text = data
        self._target = target = find_target(given["framework"], given["device"])
        target.check_shape(batch_size, seq_len)
        self._rank_was_found = given["rank"] is None and given["world_size"] is None and target.share is None
        rank, world_size = ranks.find_rank(given["rank"], given["world_size"], target.share)
        self._ring_size = resolve(given["config"], given["backend"]).ring_size
        tokenizer = data._tokenizer
        ids = Ids(repr(data), tokenizer.dtype(), tokenizer.highest_id, tokenizer.eos)
        wanted = {name: given[name] for name in _OUTPUT_ARGUMENTS}
        self._output = choose_output([ids], target, (batch_size, seq_len), packed=False, **wanted)
        lanes = batch_size * world_size if given["lanes"] is None else given["lanes"]
        if (lanes := arguments.integer("lanes", lanes, 1, state.MAX_LANES)) % world_size:
            raise ArgumentError(f"{world_size} ranks cannot share {lanes} lanes. Pass a multiple of the world size.")
        self._schedule = Schedule(
            num_samples=arguments.MAX_INT,
            batch_size=batch_size,
            rank=rank,
            world_size=world_size,
            shuffle=given["shuffle"] and "block",
            seed=arguments.integer("seed", given["seed"], 0, 2**64 - 1),
            block_samples=1,
            lanes=lanes,
            repeat=True,
            drop_last=True,
        )
        self._progress = Progress.at(0, dict.fromkeys(dealing.lanes_of(rank, world_size, lanes, batch_size)))
        self._cursor = Cursor(0, 0)
        self._notes = Notes()
        self._handed_out = 0
        self._waited_s = 0.0
        self._finish_epoch = self._closed = False
        self._forget_process()

    @property
    def backend(self) -> str:
        """No engine reads for a stream, so this is "text"."""
        return "text"

    def __len__(self) -> int:
        raise ArgumentTypeError("a TextStream is endless, so its loader has no length. Count the steps yourself.")

    def __bool__(self) -> bool:
        return True

    def seek(self, step: int) -> None:
        _refuse_to_jump("seek")

    def batch_at(self, step: int) -> Any:
        _refuse_to_jump("batch_at")

    def set_epoch(self, epoch: int) -> None:
        """Does nothing: each lane goes on into its next epoch by itself."""
        arguments.integer("epoch", epoch)

    def state_dict(self) -> dict[str, Any]:
        """Plain JSON with this rank's lanes. It counts the rows handed out, not those read ahead."""
        return state.save(self._text, self._schedule, self._output.seq_len, self._progress)

    def load_state_dict(self, state_dict: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Go on from this rank's state or, on any world size that divides the lanes, from the list of all ranks'."""
        with self._locked():
            loaded = state.load(state_dict, self._text, self._schedule, self._output.seq_len)
            self._pipeline.stop()
            self._schedule, self._progress = loaded

    def stats(self) -> dict[str, Any]:
        """Totals so far. `bad_rows` counts each row once, and includes what was read ahead."""
        totals = {"backend": self.backend, "batches": self._handed_out, "wait_seconds": self._waited_s}
        return {**totals, "bad_rows": self._notes.bad_row_count}

    def _new_pipeline(self) -> TextPipeline:
        batch_size = self._schedule.batch_size
        return TextPipeline(self._text, self._output, self._target, batch_size, self._ring_size, self._notes)

    def _next(self) -> Any:
        with self._locked():
            try:
                batches, step, waited_s, progress = self._pipeline.take(self._schedule, self._progress)
                batch = self._output.arrange(batches.fields(step))
                self._notes.warn()
                self._waited_s += waited_s
                self._handed_out += 1
                self._progress = progress
            except BaseException:
                self._pipeline.stop()  # the lanes have not moved, so another try reads this step again
                raise
            return batch

    def _check_turns(self) -> None:
        raise ArgumentError(
            "each of a DataLoader's workers would have to tokenize the whole TextStream. Pass num_workers=0: the "
            "loader reads and tokenizes ahead in threads of its own."
        )


Loader._subclass_for[TextStream] = TextLoader


def _check_order(given: dict[str, Any]) -> None:
    for name in ("repeat", "drop_last", "copy"):  # an endless stream of new arrays is the same under all of them
        arguments.boolean(name, given[name])
    if arguments.choice("packing", given["packing"], PACKINGS) != "concat":
        raise ArgumentError(f"a TextStream has only packing='concat'. For {given['packing']!r}, pretokenize the text.")
    if not isinstance(given["shuffle"], bool) and given["shuffle"] != "block":
        raise ArgumentError(
            f"a TextStream takes shuffle=True, 'block' or False, not {given['shuffle']!r}. For a full shuffle, "
            "pretokenize the text."
        )
    if given["block_samples"] is not None:
        raise ArgumentError("a TextStream shuffles documents, not blocks of samples. Leave block_samples out.")


def _refuse_to_jump(name: str) -> NoReturn:
    raise ArgumentTypeError(
        f"a TextStream has no {name}: a step is known only once the text before it is tokenized. Go on from a "
        "state_dict, or pretokenize the text."
    )
