"""`Inspector`, the Python interface behind `plast-uring inspect`."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import DTypeLike

from ... import arguments
from ...config import Config
from ...dataset import Dataset, Mixture, Source, Sources, documents, is_recipe, sources_of
from ...errors import ArgumentError, RangeError
from ...tokenizer import Tokenizer, load, of_dataset
from ..contents import Contents
from . import measures, page, pieces, steps

_MAX_SEQ_LEN = 2**26


def _checked(seq_len: int) -> int:
    return arguments.integer("seq_len", seq_len, 1, _MAX_SEQ_LEN)


class Inspector:
    """Shows what is in a dataset: its size, its document lengths, its text, and the batch of any training step.

        inspector = Inspector("tokens/")
        print(inspector.summary()["tokens"], inspector.document(0)["text"])
        rows = inspector.step(1000, seq_len=2048, batch_size=32, seed=0)["rows"]

    Results are plain dicts and lists. Text comes in pieces. A piece is a run of tokens from one document, as a dict:

        ids       The token ids.
        text      The decoded text, or None if there is no tokenizer.
        shard     The path of the file that holds the tokens.
        document  The document's number, or None if the format does not record documents.
        start     The position of the first token in the whole dataset.
        origin    The `file` and `row` that the document was tokenized from. Present only if that was recorded.
        mask      For each id, whether it is trained on. This and `spans` are present only for data with a loss mask.
        spans     The text in parts. Each has its `text`, whether it is `trained` on, and whether it is a `marker`,
                  which is one of the tokenizer's added tokens, such as the end of a turn.

    Args:
        data: A `Dataset`, or anything that `open_dataset` takes. For files of text, such as Parquet or JSON Lines, only
            `summary`, `schema`, `row` and `html` work. For a `Mixture` or its TOML file, only `step` and `html` work.
        tokenizer: The tokenizer to decode with, in any form that `pretokenize` takes. A dataset in our format has its
            own, and needs none.
        format, dtype, column, split, eos, bos, mask, config, storage_options: As for `open_dataset`.
    """

    def __init__(
        self,
        data: Dataset | Mixture | arguments.PathLike | Sequence[arguments.PathLike],
        *,
        tokenizer: Any = None,
        format: str | None = None,
        dtype: DTypeLike | None = None,
        column: str | None = None,
        split: str | None = None,
        eos: int | None = None,
        mask: str | None = "auto",
        bos: int | None = None,
        config: Config | arguments.PathLike | None = None,
        storage_options: Any = None,
    ) -> None:
        options = {"format": format, "dtype": dtype, "column": column, "split": split, "eos": eos, "bos": bos}
        options |= {"mask": mask, "storage_options": storage_options}
        if is_recipe(data):
            data = Mixture.from_file(str(data), config=config)
        self._mixture = data if isinstance(data, Mixture) else None
        if isinstance(data, Mixture):
            self._sources = [Contents(Dataset(source), **options) for source in sources_of(data).sources]
        else:
            self._sources = [Contents(data, **options, config=None if isinstance(data, Dataset) else config)]
        self._config = config
        self._given = None if tokenizer is None else load(tokenizer)

    def summary(self) -> dict[str, Any]:
        """An overview of the dataset. A value that the format does not record is None.

        The keys are:

            format, dtype, column     How the tokens are stored.
            tokens, documents, bytes  The totals.
            shards                    For each file: its `path`, `bytes`, `tokens` and `documents`.
            tokenizer, libraries      The tokenizer's name, and the libraries that encoded the text.
            highest_id, bos, eos      Ids. `bos_token` and `eos_token` have the text of the last two.
            mask                      The name of the loss mask.
            in_place                  False if the tokens must be downloaded or decoded before they can be read.
            checked                   Whether reads are compared with checksums.

        For files of text there are only `format`, `rows`, `bytes`, `shards`, and `tokens`, which is None.
        """
        if not self._has_tokens:
            files = [{"path": t.file.path, "bytes": t.file.size, "rows": count} for t, count in self._counted_tables]
            totals = {key: sum(file[key] for file in files) for key in ("bytes", "rows")}
            return {"format": self._contents.format, "tokens": None, **totals, "shards": files}
        data, layout = self._dataset, self._dataset.layout
        shards = [
            {
                "path": s.path,
                "bytes": s.status.st_size,
                "tokens": s.tokens,
                "documents": s.documents and s.documents.count,
            }
            for s in layout.shards
        ]
        return {
            "format": layout.format,
            "tokens": data.num_tokens,
            "documents": data.num_documents,
            "dtype": data.dtype.name,
            "bytes": sum(shard.status.st_size for shard in layout.shards),
            **{name: getattr(layout, name) for name in ("column", "bos", "eos", "highest_id", "in_place")},
            "checked": layout.is_checked,
            "mask": layout.masks and layout.masks.name,
            **self._about_tokenizer(),
            "shards": shards,
        }

    def _about_tokenizer(self) -> dict[str, Any]:
        layout, tokenizer = self._dataset.layout, self._tokenizer
        record = (tokenizer and tokenizer.record) or {}
        spelled = {
            f"{name}_token": tokenizer.decode([token]) if tokenizer and token is not None else None
            for name, token in (("bos", layout.bos), ("eos", layout.eos))
        }
        name = record.get("name") or record.get("file") or (tokenizer and "bytes")
        return {"tokenizer": name, "libraries": (layout.tokenizer or {}).get("libraries"), **spelled}

    def schema(self) -> dict[str, str]:
        """The names and types of the first file's columns. A format without columns has one, called `tokens`."""
        if self._tables:
            return {name: column.type for name, column in self._tables[0].columns().items()}
        return {"tokens": self._dataset.dtype.name}

    def row(self, i: int) -> dict[str, Any]:
        """Every column of row `i`, counted from 0 across all files.

        In a format without columns, a row is a document. Pickles and images are returned as bytes.
        """
        left = i = arguments.integer("the row's number", i, -arguments.MAX_INT)
        if not self._tables:
            return {"tokens": self._dataset.read(*pieces.document_span(self._dataset, i))}
        if isinstance(self._contents._source, Dataset):  # it may be a part of its shards
            pieces.document_span(self._dataset, i)
            left = int(self._dataset.documents.outer_of(i))
        for table in self._tables:
            if 0 <= left < (count := table.count()):
                return dict(table.row(left))
            left -= count
        raise RangeError(f"there is no row {i}: the rows are 0 to {i - left - 1}")

    def lengths(self) -> dict[str, Any]:
        """Statistics of the documents' lengths, in tokens.

        The keys are `documents` (their number), `mean`, `min`, `median`, `p90`, `p99`, `max` and `histogram`. That
        has a bin for each power of two, with its range (`from`, `to`) and its `documents` and `tokens`.
        """
        documents.separator(self._dataset)  # says what to pass if documents are not known
        return dict(measures.measure(self._dataset, None)["lengths"])

    def padding(self, seq_len: int) -> dict[str, dict[str, Any]]:
        """What each way of packing would cost over one epoch, for batches with targets and this context length.

        The result has an entry for "pad", "best_fit" and "concat", or only the last if documents are not known.
        Each entry has:

            rows           The number of rows in an epoch.
            padding        The number of padding tokens. `padding_share` is their fraction of all positions.
            dropped        The number of tokens that are in no row.
            cut_documents  The number of documents that are split across rows.
        """
        return dict(measures.measure(self._dataset, _checked(seq_len))["padding"])

    def document(self, i: int) -> dict[str, Any]:
        """Document `i`, counted from 0, as one piece: a dict with its `ids`, its `text` and more (see `Inspector`)."""
        i = arguments.integer("the document's number", i, -arguments.MAX_INT)
        return pieces.describe(self._dataset, self._tokenizer, *pieces.document_span(self._dataset, i), i)

    def tokens(self, start: int, stop: int) -> list[dict[str, Any]]:
        """The tokens from `start` up to `stop`, as pieces. A new piece begins with each document and each file."""
        Dataset(self._dataset).read(start, stop)  # checks the range
        return self._pieces(self._dataset, int(start), int(stop))

    def step(
        self,
        step: int | None = None,
        *,
        state: Mapping[str, Any] | None = None,
        after: int | None = None,
        epoch: int | None = None,
        **loader_arguments: Any,
    ) -> dict[str, Any]:
        """The batch that a training run got at one step.

        Describe the run with a saved `state`, or with the arguments of its `Loader`. Without a state, we assume that
        the run never changed its batch size and never skipped a step.

        Args:
            step: The number of the batch. The count starts at 0 and continues across epochs. With a `state`, the
                default is the next batch after it.
            state: The result of the loader's `state_dict()`. It records the loader's arguments, except `world_size`
                and `output`, and every earlier change of weights, batch size or length, and every skip.
            after: Use this in place of `step` for the batch that comes so many steps after the state's next one.
            epoch: Count `step` from the start of this epoch, as `Loader.batch_at` does.
            loader_arguments: The arguments of the run's `Loader`, such as `seq_len`, `batch_size`, `world_size` and
                `seed`. Without `rank`, you get the rows of all ranks.

        Returns:
            A dict with `epoch`, `position`, `seq_len`, `packing` and `rows`. Each row has its `rank`, its number in
            that rank's batch (`row`), the name of its `source` in a mixture, the number of its `sample`, its count of
            `padding` tokens, and its `pieces`. `sample` is None for a padding row that only fills up the last batch.
        """
        given = {"config": self._config} | loader_arguments
        data = Sources([self._dataset], [], []) if self._mixture is None else sources_of(self._mixture)
        run, cursor = steps.find(data, state, given, step, after, epoch)
        seq_len = run.settings.seq_len
        rows = [
            {
                "rank": row.rank,
                "row": row.number,
                "source": data.names[row.source] if data.names else None,
                "sample": row.sample if row.spans else None,
                "padding": max(0, seq_len - sum(stop - start for start, stop in row.spans)),
                "pieces": [piece for span in row.spans for piece in self._pieces(data.sources[row.source], *span)],
            }
            for row in steps.rows(run, cursor, loader_arguments.get("rank"))
        ]
        return {**cursor._asdict(), "seq_len": seq_len, "packing": run.packing, "rows": rows}

    def html(self, path: arguments.PathLike, *, seq_len: int = 2048, step: Mapping[str, Any] | None = None) -> None:
        """Write a self-contained web page with the summary, a histogram of lengths, and a picture of each packing.

        Args:
            path: The file to write. An earlier report there is replaced, but any other file is an error.
            seq_len: The context length for which the packings are shown.
            step: A result of `step()`, to show that batch too.
        """
        if step is not None and not (isinstance(step, Mapping) and "rows" in step):
            raise ArgumentError(f"step must be a result of Inspector.step(), not a {type(step).__name__}")
        self._write_page(path, {"step": step} if step else {}, seq_len)

    def _overview(self, seq_len: int, pictured_rows: int = 0) -> dict[str, Any]:
        report: dict[str, Any] = {"summary": self.summary(), "schema": self.schema()}
        return (
            report | measures.measure(self._dataset, _checked(seq_len), pictured_rows) if self._has_tokens else report
        )

    def _write_page(self, path: arguments.PathLike, asked: dict[str, Any], seq_len: int) -> dict[str, Any]:
        """Write the page, and return its content for `--json`, without the samples and pictures that the page adds."""
        place = arguments.path("the page's path", path)
        page.check_path(place)
        report = asked if self._mixture is not None and "step" in asked else self._overview(seq_len, page.ROWS) | asked
        extra = {"packed": report.pop("packed")} if "packed" in report else {}
        if "padding" in report and not report.keys() & {"step", "document", "tokens"}:
            extra["tokens"] = self.tokens(0, min(self._dataset.num_tokens, page.SAMPLE_TOKENS))
        elif "summary" in report and "row" not in report and report["summary"].get("rows"):
            extra["row"] = self.row(0)
        page.write(place, report | extra)
        return report

    def _pieces(self, dataset: Source, start: int, stop: int) -> list[dict[str, Any]]:
        return [pieces.describe(dataset, self._tokenizer, *piece) for piece in pieces.cut(dataset, start, stop)]

    @property
    def _contents(self) -> Contents:
        if self._mixture is not None:
            raise ArgumentError(
                "for a mixture, only a step can be shown (--step). For anything else, inspect its datasets one at a "
                "time."
            )
        return self._sources[0]

    @property
    def _has_tokens(self) -> bool:
        return self._contents.has_tokens

    @property
    def _dataset(self) -> Source:
        if not self._has_tokens:
            raise ArgumentError(
                f"{self._tables[0].file.path} has no column of tokens, so only its rows can be shown (--row). "
                "Pretokenize text first; for tokens in a column of bytes, pass dtype."
            )
        return self._contents.dataset

    @property
    def _tables(self) -> Sequence[Any]:
        return self._contents.lines or self._contents.tables

    @functools.cached_property
    def _counted_tables(self) -> list[tuple[Any, int]]:
        return [(table, table.count()) for table in self._tables]

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer | None:
        """The ids of a mixture's sources mean the same, so one's tokenizer serves all."""
        found = [of_dataset(source.dataset.layout, self._given) for source in self._sources]
        return next(filter(None, found), None)
