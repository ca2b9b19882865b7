"""A whole job, from its checked arguments to its summary."""

import contextlib
import dataclasses
import itertools
import json
import os
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import xxhash

from .. import arguments
from ..config import Config
from ..errors import ArgumentError, DataError, ExistsError, printable
from ..files import File, durable, finder, publish, remote
from ..formats import native
from ..formats.native import Manifest, manifest
from ..text import corpus, dict_rows, finding, guesses, hf_datasets, id_rows, iterable
from ..text.base import TextBatch
from ..tokenizer import Tokenizer, loading, spelling
from ..tokenizer.chat import counts
from ..tokenizer.chat import settings as chat_settings
from . import chat, identity, origins, output, report, shuffle, units
from .encode import JobSettings, Unit
from .journal import Journal
from .options import Options, check_for_iterable
from .pool import Pool
from .ray_pool import RayPool
from .runner import Executor, Runner
from .summary import Summary
from .tasks import Result


def run(inputs: Any, out: arguments.PathLike, options: Options, *, shows_summary: bool = True) -> Summary:
    """Run a job. Without `shows_summary`, guessed columns and skipped files are reported as warnings."""
    if not remote.is_remote(out):
        return _run(inputs, out, options, shows_summary)
    if options.task:
        raise ArgumentError(
            "a job with task cannot write to a URL, as its parts must lock a shared folder. Write to a folder, and "
            "upload that afterwards."
        )
    with output.staged(out, options.storage_options, options.overwrite) as (folder, url):
        summary = _run(inputs, folder, options, shows_summary, url)
    return dataclasses.replace(summary, out=url, report=summary.report and f"{url}/{manifest.REPORT}")


def _run(
    inputs: Any, out: arguments.PathLike, options: Options, shows_summary: bool, url: str | None = None
) -> Summary:
    started = time.perf_counter()
    job = _Job(inputs, destination := publish.LocalDestination(out), options, url)
    try:
        job.examine()
        if not shows_summary:
            job.passed_over.warn()
            guesses.warn("the corpus", job.guessed_columns)
        content = job.run()
    finally:
        job.executor.close()
    results = list(job.journal.finished.values())
    chat.warn(counts.total(result.chat_counts for result in results))
    if options.special_tokens == "text" and (message := job.spelling_warning(results)):
        warnings.warn(printable(message), RuntimeWarning, stacklevel=4)
    shards = content.shards if content else [shard for result in results for shard in result.shards]
    counted: Sequence[Manifest | Result] = [content] if content else results
    has_example = shows_summary and options.chat and content
    return Summary(
        out=str(destination.place),
        complete=content is not None,
        already_done=job.already_done,
        files=identity.count_files((content or job.wanted).job),
        documents=sum(shard.documents for shard in shards),
        empty_documents=sum(each.empty_documents for each in counted),
        bad_rows=sum(each.bad_rows for each in counted),
        report=str(destination.place / manifest.REPORT) if content and content.bad_rows else None,
        tokens=sum(shard.tokens for shard in shards),
        new_tokens=job.runner.new_tokens,
        reused_units=job.runner.reused,
        shards=len(shards),
        dtype=job.wanted.dtype,
        tokenizer=job.wanted.tokenizer.get("name"),
        libraries=(content or job.wanted).tokenizer.get("libraries", []),
        bos=job.tokenizer.marker(job.wanted.bos),
        eos=job.tokenizer.marker(job.wanted.eos),
        seconds=time.perf_counter() - started,
        inferred_columns=job.guessed_columns,
        passed_over=job.passed_over.in_order(),
        chat=content.job.get(chat.COUNTS) if content else None,
        first_conversation=chat.first_conversation(destination.place, job.tokenizer) if has_example else None,
    )


class _Job:
    wanted: Manifest  # as far as it is known before the work
    _rows: Iterator[Any] | None  # of an iterable

    def __init__(self, inputs: Any, destination: publish.LocalDestination, options: Options, url: str | None) -> None:
        self._destination, self._options = destination, options
        self._out, self._work = destination.place, destination.work
        self._ids = id_rows.IdRows(inputs) if options.tokenizer is None else None
        places, self._rows = (None, self._ids.rows) if self._ids else iterable.separate(inputs)
        self._inputs = inputs
        if self._rows is not None:
            check_for_iterable(options)
        self._paths, self.passed_over = list[str](), finder.PassedOver()
        if self._rows is None:
            self._paths, self.passed_over = finding.find(
                places, url or str(self._out), options.storage_options, None, options.reading, options.split
            )
        self._tokenizer_files = loading.find("bytes" if self._ids else options.tokenizer, with_markers=not options.chat)
        self._may_be_fast = Config().fastokens
        self._chat: chat_settings.ChatSettings | None = None
        self._base: Manifest | None = None  # the dataset that is appended to
        self._part = options.task[0] if options.task else None
        self.already_done = self._lacks_declarations = False
        self.journal = Journal(self._work, trusts_fastokens=self._may_be_fast)
        self.executor = self._pool(self._tokenizer_files.definition)

    def _entry_of(self, rows: Any) -> dict[str, Any]:
        """An iterable, as the manifest lists it."""
        if (digests := hf_datasets.digests(rows)) is None:
            return identity.ITERABLE
        reading = self._options.reading
        if self._ids or reading.fields:
            return identity.dataset_entry(digests, reading.text_column or (id_rows.COLUMN if self._ids else ""))
        column = dict_rows.text_column(iterable.PLACE, rows, reading.text_column)
        return identity.dataset_entry(digests, ".".join(column))

    def _pool(self, definition: bytes | None) -> Executor:
        return (RayPool if self._options.on_ray else Pool)(self._options.workers, definition)

    def examine(self) -> None:
        """Look into each input, while the workers start."""
        options = self._options
        if options.overwrite or not os.path.exists(self._out / manifest.NAME):
            stored_bytes = sum(File.at(path).size for path in self._paths)
            self.executor.warm_up(1 + stored_bytes // units.unit_bytes(stored_bytes))
        self._iterable_entry = self._entry_of(self._inputs)
        self._all_files = corpus.examine_all(self._paths, options.reading)
        self.guessed_columns = guesses.count((file.column for file in self._all_files), options.reading.text_column)

    def run(self) -> Manifest | None:
        """The dataset's manifest, or None if it waits for other parts."""
        destination, options = self._destination, self._options
        has_dataset = os.path.exists(self._out / manifest.NAME)
        self._files = self._all_files  # those that are to be tokenized
        self.tokenizer = self._load(None if options.overwrite else self._earlier(has_dataset))
        if self.tokenizer.definition != self._tokenizer_files.definition:
            self.executor.close()
            self.executor = self._pool(self.tokenizer.definition)
        self.runner = Runner(self.executor, self.journal, options.progress, self.tokenizer)
        if options.chat:
            column = options.reading.text_column
            self._chat = chat_settings.resolve(options.chat, self._tokenizer_files, self.tokenizer, column)
        self._describe()
        # Even with overwrite, keep a dataset that this same job completed in another part, or before it was killed.
        anew = options.overwrite and not options.task and not destination.is_installing()
        if has_dataset and not os.path.exists(self._work) and (content := self._finished(anew)):
            return self._done_already(content)  # without a write, so the folder may be read-only
        with destination.claim(self._part):
            with destination.turn():
                if content := self._finished(anew):
                    return self._done_already(content)
                settings = self._begin()
            self._warn_of_declarations()
            with self._keeping_finished_work():
                return self._make(settings)

    def _done_already(self, content: Manifest) -> Manifest:
        self.already_done = True
        self._warn_of_declarations()
        return content

    def _warn_of_declarations(self) -> None:
        if self._lacks_declarations:
            loading.warn_of_declarations(str(self._out))

    def spelling_warning(self, results: Sequence[Result]) -> str | None:
        return spelling.warning(self.tokenizer.definition, (result.spelled for result in results))

    def _earlier(self, has_dataset: bool) -> dict[str, Any] | None:
        """The settings of the dataset in the folder, or else of its unfinished job."""
        return identity.settings(identity.read(self._out)) if has_dataset else self.journal.job()

    def _load(self, earlier: dict[str, Any] | None) -> Tokenizer:
        options = self._options
        if self._ids:
            appended_to = earlier["dtype"] if earlier and options.append else None
            return loading.for_ids(options.bos, options.eos, options.dtype or appended_to or "uint32")
        tokenizer = loading.load(
            self._tokenizer_files, options.bos, options.eos, options.special_tokens, fast=self._may_be_fast
        )
        if earlier:
            declared = tokenizer
            tokenizer = loading.as_recorded(tokenizer, earlier["tokenizer"]["sha256"], earlier["bos"])
            self._lacks_declarations = tokenizer is not declared
        if options.eos == "auto" and options.special_tokens == "text" and not options.chat:
            loading.warn_of_end_of_turn(tokenizer)
        tokenizer.record |= {"awkward_xxh3": tokenizer.awkward_xxh3, "libraries": tokenizer.libraries()}
        return tokenizer

    def _describe(self) -> None:
        tokenizer, options = self.tokenizer, self._options
        dtype = tokenizer.dtype(options.dtype or (self._base and self._base.dtype) or None)
        inputs = list(map(identity.entry, self._files)) if self._rows is None else [self._iterable_entry]
        job = options.recorded() | {"inputs": inputs}
        markers = tokenizer.bos, tokenizer.eos
        if self._chat:
            job[chat.SETTINGS], markers = self._chat.record(), (None, None)  # the template writes its own
        self.wanted = Manifest(dtype.name, tokenizer.highest_id, *markers, tokenizer.record, job, 0, [])

    def _keep_date(self, earlier: dict[str, Any] | None) -> None:
        """A chat template may write the date, which must be the same in all of a dataset."""
        if self._chat and earlier:
            self._chat = self._chat.on_date_of(earlier.get(chat.SETTINGS))
            self._describe()

    def _finished(self, anew: bool) -> Manifest | None:
        """The dataset in the folder, if nothing is left to do. Raises if it is one that the job may not touch."""
        out, options = self._out, self._options
        if anew:
            return None
        if not os.path.exists(out / manifest.NAME):
            if not options.overwrite:
                output.refuse_other_data(self._destination, self.tokenizer.definition)
            return None
        try:
            found = identity.read(out)
            self._keep_date(found.job)
            if options.append:
                same = identity.settings(found)["tokenizer"] == identity.settings(self.wanted)["tokenizer"]
                wanted = dataclasses.replace(self.wanted, dtype=options.dtype or found.dtype) if same else self.wanted
                self._base, self._files = found, identity.to_append(out, found, wanted, self._all_files)
                self._describe()
                has_new_rows = self._rows is not None and identity.is_new(out, found, self._iterable_entry)
                return None if self._files or has_new_rows else found
            if change := identity.finished_difference(out, found, self.wanted, self._files, options.skip):
                raise publish.exists(out, change)
        except ExistsError:
            if options.overwrite:
                return None
            raise
        return found

    def _begin(self) -> JobSettings:
        """Take over the work that an earlier run of this job has left, if there is any."""
        options, journal = self._options, self.journal
        earlier = journal.job()
        self._keep_date(None if self._base else earlier)
        job = identity.settings(self.wanted) | {"append": self._base and xxhash.xxh3_64_hexdigest(self._base.encode())}
        fingerprint = json.dumps(job | {"inputs": None})
        if self._rows is None:
            job["inputs"] = [identity.entry(file) | {"modified_ns": corpus.stamp(file)} for file in self._files]
        if earlier is None or identity.has_iterable(earlier):
            earlier = None
            if self._part is None:
                journal.discard()
        elif change := identity.difference(earlier, job, journal.refused()) if earlier else "another release began it":
            if not options.overwrite or (self._part is not None and self._destination.has_other_parts(self._part)):
                raise ExistsError(
                    f"{self._out} holds the unfinished work of another job: {change}. Run that job as it was, choose "
                    "another folder, or, once it has stopped, start over with overwrite=True (--overwrite)."
                )
            journal.discard()
            earlier = None
        job["encoder"] = self._settle_encoder(earlier and earlier.get("encoder"))
        if earlier != job or not (self._work / publish.JOB_FILE).exists():
            journal.begin(job)
        bos, eos, dtype = self.wanted.bos, self.wanted.eos, np.dtype(self.wanted.dtype)
        how = {name: getattr(self.tokenizer, name) for name in ("special_tokens", "family", "takes_ids")}
        return JobSettings(
            bos, eos, dtype, options.shard_size, options.skip, str(self._work), fingerprint, chat=self._chat, **how
        )

    def _settle_encoder(self, begun_with: dict[str, Any] | None) -> dict[str, Any]:
        """Check that our libraries give the same ids as those of the earlier work, and list both in the manifest."""
        own = identity.encoder(self.wanted.tokenizer)
        may_start_anew = self._options.overwrite and self._part is None
        if begun_with and may_start_anew and begun_with["awkward_xxh3"] != own["awkward_xxh3"]:
            self.journal.discard()
            begun_with = None
        own = identity.joined_encoder(begun_with or {}, own, f"cannot resume the job in {self._out}")
        if self._base:
            own = identity.joined_encoder(self._base.tokenizer, own, f"cannot append to {self._out}")
        self.wanted = dataclasses.replace(self.wanted, tokenizer=self.wanted.tokenizer | own)
        return own

    @contextlib.contextmanager
    def _keeping_finished_work(self) -> Iterator[None]:
        journal = self.journal
        journal.load(self._options.skip)
        if self._part is None:
            journal.sweep()
        try:
            yield
        except BaseException as error:
            self.executor.close()
            if isinstance(error, DataError):
                journal.refuse(os.path.basename(file.path) for file in self._files if corpus.is_blamed(file, error))
            if self._part is None and not self._destination.is_installing():
                with contextlib.suppress(OSError):
                    has_work = any(result.shards for result in journal.finished.values())
                    journal.sweep() if has_work and self._rows is None else journal.discard()
            raise

    def _make(self, settings: JobSettings) -> Manifest | None:
        options, seed = self._options, self._options.shuffle_documents
        first = settings
        if seed is not None:  # its shards are read whole by the shuffle
            first = dataclasses.replace(settings, shard_size=shuffle.held_bytes(sum(f.text_bytes for f in self._files)))
        todo = units.cut(self._files, first)
        if self._rows is not None:
            self.runner.tokenize(units.spooled(self._batches(self._rows), first, todo))
        else:
            self.runner.tokenize(units.part(todo, *options.task) if options.task else todo)
        with self._destination.turn() if options.task else contextlib.nullcontext():
            if options.task:
                if content := self._finished(anew=False):
                    return content
                self.journal.load(options.skip)
                self._settle_encoder((self.journal.job() or {}).get("encoder"))  # other parts have added theirs
            if (done := units.outcome(todo, self.journal.finished)) is None:
                return None
            for file in self._files:
                corpus.check_unchanged(file)
            content = self._count(done)
            if self._ids:
                highest_id = max(self._ids.highest_id, content.bos or 0, content.eos or 0)
                content = dataclasses.replace(content, highest_id=highest_id)
            shuffled = [] if seed is None else self.runner.shuffle(settings, [result for _, result in done], seed)
            self._install(dataclasses.replace(content, shards=origins.write(self._work, done, shuffled, seed)), done)
        return manifest.read(str(self._out))

    def _batches(self, rows: Iterator[Any]) -> Iterator[TextBatch]:
        if self._ids:
            return self._ids.batches(self._options.reading.text_column, self.tokenizer.highest_id)
        reading = self._options.reading
        if reading.fields:
            return iterable.whole_row_batches(rows, reading.fields, hf_datasets.is_hf_object(self._inputs))
        return iterable.batches(rows, reading.text_column)

    def _count(self, done: Sequence[tuple[Unit, Result]]) -> Manifest:
        shards = [shard for _, result in done for shard in result.shards]
        empty, bad = sum(result.empty_documents for _, result in done), sum(result.bad_rows for _, result in done)
        if not shards and not self._base:
            place = self._files[0].path if self._files else iterable.PLACE
            others = f" and {len(self._files) - 1} more" if len(self._files) > 1 else ""
            cause = f"; the first is {next(report.lines(self._work, done)).decode().strip()}" if bad else ""
            self.journal.discard()
            raise DataError(
                f"there is no text in {place}{others} ({empty} empty documents, {bad} bad rows{cause}). "
                "Check the inputs and text_column."
            )
        job = self.wanted.job
        if self._chat:
            job = job | {chat.COUNTS: counts.total(result.chat_counts for _, result in done)}
        return dataclasses.replace(self.wanted, job=job, shards=shards, empty_documents=empty, bad_rows=bad)

    def _install(self, content: Manifest, done: Sequence[tuple[Unit, Result]]) -> None:
        base, old_report = self._base, self._out / manifest.REPORT
        if content.bad_rows:
            earlier = report.stored_lines(old_report) if base and old_report.exists() else ()
            durable.write_whole(self._work / manifest.REPORT, itertools.chain(earlier, report.lines(self._work, done)))
        content = identity.appended(base, content) if base else content
        native.install(self._destination, content, self.tokenizer.definition, base)
