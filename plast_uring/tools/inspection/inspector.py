"""The questions that can be put to a dataset."""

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
    """Looks inside a dataset of any format. Every answer is plain data. docs/tools.md lists their keys.

    Args:
        data: A `Dataset`, or whatever `open_dataset` takes; also a table of text, for its rows. Of a `Mixture` or
            its file, only steps can be seen.
        tokenizer: For decoding, in any form that `pretokenize` takes. A dataset of ours brings its own.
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
        """The format, the totals, the markers, and each shard. What is not recorded is None."""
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
        """The columns of the first shard with their types, as the format spells them. Bare tokens are one column."""
        if self._tables:
            return {name: column.type for name, column in self._tables[0].columns().items()}
        return {"tokens": self._dataset.dtype.name}

    def row(self, i: int) -> dict[str, Any]:
        """Every column of row `i`, counted over all shards. Pickles and images stay bytes."""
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
        """The documents' lengths in tokens: percentiles, and a histogram by powers of two."""
        documents.separator(self._dataset)  # says what to pass if documents are not known
        return dict(measures.measure(self._dataset, None)["lengths"])

    def padding(self, seq_len: int) -> dict[str, dict[str, Any]]:
        """What each packing makes of one epoch. Where documents are not known, there is only "concat"."""
        return dict(measures.measure(self._dataset, _checked(seq_len))["padding"])

    def document(self, i: int) -> dict[str, Any]:
        """Document `i`: its `shard`, its `start` among the tokens, its `ids`, and with a tokenizer its `text`."""
        i = arguments.integer("the document's number", i, -arguments.MAX_INT)
        return pieces.describe(self._dataset, self._tokenizer, *pieces.document_span(self._dataset, i), i)

    def tokens(self, start: int, stop: int) -> list[dict[str, Any]]:
        """Any range of tokens, as pieces like that of `document`: one for each shard and document in it."""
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
        """The rows that a step of a training run had, each with its pieces.

        Args:
            step: Counts the batches that the run took, from 0 and on through its epochs.
            state: From `state_dict()`. It gives the loader's arguments but for `world_size` and `output`, and the
                weights, batch sizes, lengths and skips of all earlier steps. Without `step`, it is the next one.
            after: In place of `step`: so many steps after that next one.
            epoch: Makes `step` count from the start of this epoch, as `batch_at` does.
            loader_arguments: Those of the run's `Loader`. Without `rank`, the rows of all ranks are given.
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
        """Write one self-contained page: the summary, the plots, and the packed rows at `seq_len`.

        `step` is a result of `step()` to show as well. An earlier page at `path` is replaced, and no other file.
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
        """Returns what was asked for with the overview, but without what only a page shows."""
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
            raise ArgumentError("of a mixture, only a step can be seen (--step). Inspect its sources one at a time.")
        return self._sources[0]

    @property
    def _has_tokens(self) -> bool:
        return self._contents.has_tokens

    @property
    def _dataset(self) -> Source:
        if not self._has_tokens:
            raise ArgumentError(
                f"{self._tables[0].file.path} has no column of tokens, so only its rows can be seen (--row). "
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
