"""What a job tells its user at the end."""

from dataclasses import dataclass

from ..errors import printable
from . import chat

_LISTED_FILES = 10


@dataclass(frozen=True)
class Summary:
    """The counts are those of the whole dataset once it is `complete`, and before that those of all finished parts."""

    out: str
    complete: bool
    already_done: bool
    files: int
    documents: int
    empty_documents: int
    bad_rows: int
    report: str | None  # the file that lists the bad rows
    tokens: int
    new_tokens: int  # made by this run
    reused_units: int  # that an earlier run had finished
    shards: int
    dtype: str
    tokenizer: str | None
    libraries: list[str]
    bos: str  # spelled out, with its id
    eos: str
    seconds: float
    inferred_columns: dict[str, int]  # taken for being the only one with strings, and in how many files
    passed_over: list[str]
    chat: dict[str, int] | None = None  # what was counted in conversations
    first_conversation: str | None = None  # with its trained tokens and its markers in brackets

    def __str__(self) -> str:
        rate = f" in {self.seconds:.1f} s, {self.new_tokens / self.seconds / 1e6:.1f} M tokens/s"
        how = "Already done" if self.already_done else f"Done{rate}" if self.complete else f"Part done{rate}"
        source = f" from {self.files:,} file(s)" if self.files else ""
        libraries = f" ({', '.join(self.libraries)})" if self.libraries else ""
        markers = "special tokens come from the chat template" if self.chat else f"BOS {self.bos}, EOS {self.eos}"
        lines = [
            f"{how}: {self.out}",
            f"  {self.tokens:,} {self.dtype} tokens in {self.shards:,} shard(s){'' if self.complete else ' so far'}",
            f"  {self.documents:,} document(s){source}; {self.empty_documents:,} empty left out",
            f"  tokenizer {self.tokenizer or 'none'}{libraries}; {markers}",
        ]
        lines += (
            f"  {line}" for line in (chat.summary(self.chat, self.tokens, self.first_conversation) if self.chat else ())
        )
        for column, count in list(self.inferred_columns.items())[:_LISTED_FILES]:
            lines.append(f"  {count:,} file(s) have no column 'text', so {column!r} was used")
        if self.bad_rows:
            lines.append(f"  {self.bad_rows:,} bad row(s) skipped" + (f": see {self.report}" if self.report else ""))
        if self.reused_units:
            lines.append(f"  resumed with {self.reused_units:,} unit(s) of work already finished")
        if not self.complete:
            lines.append("  the dataset will be complete once the other parts have finished")
        lines += (f"  skipped file: {path}" for path in self.passed_over[:_LISTED_FILES])
        if len(self.passed_over) > _LISTED_FILES:
            lines.append(f"  and {len(self.passed_over) - _LISTED_FILES:,} more, which --json lists")
        return "\n".join(map(printable, lines))
