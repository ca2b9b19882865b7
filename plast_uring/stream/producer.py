"""The producer for a `TextStream`: lanes take the place of the order, the readers and the engine."""

from typing import Any, NoReturn

from .. import arguments
from ..deliver import Delivery
from ..engine import Ring
from ..errors import ArgumentError, ArgumentTypeError
from ..loader.chunks import Chunk
from ..loader.producer import Producer
from ..loader.settings import Ids, Settings
from ..tokenizer import Tokenizer, loading
from . import dealing, state
from .files import Files
from .notes import Notes
from .rows import Progress, RowMaker, TextChunk


class TextProducer(Producer[Progress]):
    def __init__(self, name: str, files: Files, tokenizer: Tokenizer, settings: Settings) -> None:
        _check(settings)
        self._files = files
        self._tokenizer = self._given_tokenizer = tokenizer
        self._notes = Notes()
        self._schedule = settings.schedule(settings.shuffle and "block", 1, repeat=True)
        lanes, world_size = arguments.integer("lanes", self._schedule.lanes, 1, state.MAX_LANES), settings.world_size
        if lanes % world_size:
            raise ArgumentError(
                f"{world_size} ranks cannot share {lanes} lanes equally. Set lanes to a multiple of the world size."
            )
        output = settings.output_for([Ids(name, tokenizer.dtype(), tokenizer.highest_id, tokenizer.eos)])
        start = Progress.at(0, dict.fromkeys(dealing.lanes_of(settings.rank, world_size, lanes, settings.batch_size)))
        super().__init__(settings, output, start, settings.config.ring_size, 1)

    @property
    def backend(self) -> str:
        return "text"

    @property
    def epoch(self) -> int:
        return 0

    def settled(self) -> dict[str, Any]:
        return {"packing": "concat", "repeat": True, "order": 1}

    def steps_per_epoch(self) -> int:
        raise ArgumentTypeError("a TextStream is endless, so its loader has no length. Count the steps yourself.")

    def seek(self, step: int) -> None:
        _refuse_to_jump("seek")

    def samples_before(self) -> int:
        return self.position.position

    def seek_samples(self, samples: int) -> None:
        _refuse_to_jump("seek")

    def skip(self, steps: int) -> None:
        _refuse_to_jump("skip")

    def batch_at(self, step: int) -> Any:
        _refuse_to_jump("batch_at")

    def set_epoch(self, epoch: int) -> None:
        """Each lane goes on into its next epoch by itself."""

    def state_dict(self) -> dict[str, Any]:
        return state.save(self._files, self._tokenizer, self._schedule, self.output.seq_len, self.position)

    def load_state_dict(self, state_dict: Any) -> None:
        tokenizer = state.tokenizer_for(state_dict, self._given_tokenizer)
        schedule, progress = state.load(state_dict, self._files, tokenizer, self._schedule, self.output.seq_len)
        if tokenizer is not self._given_tokenizer:
            loading.warn_of_declarations("the state")
        self.move(progress)
        self._schedule, self._tokenizer = schedule, tokenizer

    def stats(self) -> dict[str, Any]:
        return super().stats() | {"bad_rows": self._notes.bad_row_count}

    def _next_chunk(self) -> bool:
        super()._next_chunk()
        self._notes.warn()
        return True

    def _start_reading(self, delivery: Delivery, ring: Ring, position: Progress) -> RowMaker:
        return RowMaker(
            self._files, self._tokenizer, self.output, self._schedule, position, self._notes, delivery, ring
        )

    def _start_of(self, chunk: Chunk, position: Progress) -> Progress:
        assert isinstance(chunk, TextChunk)
        return chunk.before

    def _advance(self, start: Progress, steps: int) -> Progress:
        return Progress(start.position + steps * self._schedule.global_batch, start.trails, start.row_lanes[:steps])


def _check(settings: Settings) -> None:
    """An endless stream of new arrays is the same under any `repeat`, `drop_last` and `copy`."""
    if settings.max_seq_len is not None or settings.order == 2:
        raise ArgumentError("max_seq_len and order=2 are for token shards. Leave them out, or pretokenize the text.")
    if settings.config.verify is True:
        raise ArgumentError("verify is True, but text has no checksums. Pretokenize it, or set verify to 'auto'.")
    if settings.packing_for(None) != "concat":
        raise ArgumentError(
            f"a TextStream supports only packing='concat'. For {settings.packing!r}, pretokenize the text."
        )
    if settings.shuffle == "full":
        raise ArgumentError(
            "a TextStream takes shuffle=True, 'block' or False, not 'full'. For a full shuffle, pretokenize the text."
        )
    if settings.block_samples is not None:
        raise ArgumentError("a TextStream shuffles documents, not blocks of samples. Leave block_samples out.")
    if settings.storage_options is not None:
        raise ArgumentError(
            "storage_options belongs to the TextStream, which opens the files. Pass it there, and not to the Loader."
        )


def _refuse_to_jump(name: str) -> NoReturn:
    raise ArgumentTypeError(
        f"a TextStream has no {name}, because it cannot find a step without tokenizing all the text before it. Resume "
        "from a state_dict, or pretokenize the text."
    )
