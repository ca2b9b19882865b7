"""The adapter against the real torchtitan: `sh scripts/test-trainers.sh torchtitan`."""

import copy
import itertools
import json
import re
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import counting_documents, needs, pretokenize, write_bare, write_documents
from launching import launch, noted
from masked import conversations, write_native
from pages import code_of

import plast_uring as pu

with warnings.catch_warnings(action="ignore"):
    needs("torchtitan")
    import titan_runs
    import torch.distributed.checkpoint as dcp
    from torchtitan.components import data as titan
    from torchtitan.components import validator as titan_validator
    from torchtitan.components.data.text_datasets import TextProcessor
    from torchtitan.models.common.attention import create_varlen_metadata_for_document

    from plast_uring.adapters.torchtitan import DataLoader, Validator

pytestmark = pytest.mark.filterwarnings("ignore:io_uring is not available", "ignore:torch.distributed is disabled")

CONTEXT, ROWS = titan_runs.CONTEXT, titan_runs.ROWS
DOCUMENTS = counting_documents(np.random.default_rng(0).integers(2, CONTEXT, 100, endpoint=True))
HELD_OUT = counting_documents([16, 9, 5, 12, 14, 3, 13], first=1500)  # five rows, so the last step is not full
BEST_FIT = {"packing": "best_fit"}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_documents(tmp_path_factory.mktemp("titan") / "tokens", DOCUMENTS, [40])


def build(config, rank=0, ranks=1, rows=ROWS, tokenizer=None):
    sizes = {"max_context_length": CONTEXT, "num_tokens_per_microbatch": int(rows * CONTEXT)}
    return config.build(dp_world_size=ranks, dp_rank=rank, tokenizer=tokenizer, **sizes)


def loader_of(data, rank=0, ranks=1, rows=ROWS, **fields):
    return build(DataLoader.Config(data=data, **fields), rank, ranks, rows)


def trained(microbatches, fields=("input", "labels")):
    """These fields at each place that has a loss."""
    return [
        place
        for batch in microbatches
        for place in zip(*(getattr(batch, name)[batch.labels != -100].tolist() for name in fields), strict=True)
    ]


def pairs_in(documents):
    return [pair for document in documents for pair in itertools.pairwise(document)]


def rows_of(loader, steps):
    return [row for batch in itertools.islice(loader, steps) for row in batch.input.reshape(-1, CONTEXT).tolist()]


class TestMicrobatches:
    def own_loader(self, tmp_path, packing, **fields):
        """torchtitan's, with a tokenizer that gives the same documents."""
        path = tmp_path / "documents.jsonl"
        path.write_text("".join(json.dumps({"text": json.dumps(document)}) + "\n" for document in DOCUMENTS))
        source = titan.IndexedJsonlSource.Config(patterns=(str(path),))
        dataset = packing(dataset=titan.SingleDatasetConfig(source=source, processor=TextProcessor.Config()))
        config = titan.GrainDataLoader.Config(dataset=dataset, shuffle=False, repeat=False, **fields)
        return list(build(config, tokenizer=SimpleNamespace(encode=lambda text, **_: json.loads(text))))

    def test_concatenated_tokens_are_those_of_torchtitans_loader(self, data, tmp_path):
        theirs = self.own_loader(tmp_path, titan.ConcatThenSplitPackingConfig, max_num_documents=32)
        ours = list(loader_of(data, shuffle=False, repeat=False, max_num_documents=32))
        assert trained(ours) == trained(theirs) == pairs_in(DOCUMENTS)

    @pytest.mark.parametrize("layers", [0, 2])
    def test_packed_documents_positions_and_counts_are_those_of_torchtitans_loader(self, data, tmp_path, layers):
        theirs = self.own_loader(tmp_path, titan.FirstFitPackingConfig, num_mtp_layers=layers)
        ours = list(loader_of(data, repeat=False, num_mtp_layers=layers, loader_arguments=BEST_FIT))
        fields = ("input", "labels", "positions")
        assert sorted(trained(ours, fields)) == sorted(trained(theirs, fields))
        losses = [sum(batch.loss_token_counts for batch in own).tolist() for own in (ours, theirs)]
        assert losses[0] == losses[1]
        routed = sum(batch.routing_token_counts for batch in ours).tolist()
        assert routed == [sum(len(document) - depth for document in DOCUMENTS) for depth in range(layers + 1)]
        for name in (*fields, "padding_mask", "loss_token_counts", "routing_token_counts"):
            assert len({(getattr(batch, name).dtype, getattr(batch, name).shape) for batch in ours + theirs}) == 1

    def test_the_padding_of_a_row_is_one_sequence(self, tmp_path):
        data = write_documents(tmp_path / "tokens", counting_documents([3, 14]))
        options = {"shuffle": False, "repeat": False, "max_num_documents": 3, "loader_arguments": {"packing": "pad"}}
        (batch,) = loader_of(data, rows=3, **options)
        assert batch.positions.tolist() == [*range(3), *range(13), *range(14), *range(2), *range(16)]
        assert batch.padding_mask.tolist() == [False] * 3 + [True] * 13 + [False] * 14 + [True] * 18
        assert (batch.loss_token_counts.tolist(), batch.routing_token_counts.tolist()) == (15, [17])
        found = create_varlen_metadata_for_document(
            batch.positions, padding_mask=batch.padding_mask, max_num_documents=3, max_context_length=CONTEXT
        )
        assert found.cu_seq_q.tolist() == [0, 3, 16, 30, 32, 48, 48]

    def test_prompts_have_no_loss_and_are_not_padding(self, tmp_path):
        documents, masks = conversations(1, 40, CONTEXT)
        write_native(tmp_path / "chats", documents, masks)
        batches = list(loader_of(tmp_path / "chats", repeat=False))
        has_loss = [bit for mask in masks for bit in mask[1:]]
        assert sorted(trained(batches)) == sorted(itertools.compress(pairs_in(documents), has_loss))
        assert sum(batch.loss_token_counts for batch in batches) == sum(has_loss)
        assert sum((~batch.padding_mask).sum() for batch in batches) == sum(map(len, documents))

    def test_too_many_documents_are_an_error_or_the_shortest_are_joined(self, tmp_path):
        data = write_documents(tmp_path / "tokens", counting_documents([6, 2, 8, 1, 12, 3, 9]))
        with pytest.raises(pu.PlastError, match="has 6 documents, and max_num_documents is 5"):
            next(iter(loader_of(data, shuffle=False, max_num_documents=5)))
        apart = next(iter(loader_of(data, shuffle=False, max_num_documents=6)))
        for limit, lengths in {5: [8, 8, 1, 12, 3], 4: [8, 8, 1, 15], 2: [16, 16]}.items():
            joined = next(iter(loader_of(data, shuffle=False, max_num_documents=limit, too_many_documents="join")))
            assert joined.positions.tolist() == [position for length in lengths for position in range(length)]
            assert joined.input.equal(apart.input) and joined.labels.equal(apart.labels)

    def test_joining_again_and_again_warns(self, data):
        batches = iter(loader_of(data, max_num_documents=2, too_many_documents="join"))
        apart = itertools.islice(loader_of(data), 50)
        tenth = [step for step, batch in enumerate(apart, 1) if batch.positions.eq(0).sum() > 2][9]
        with pytest.warns(RuntimeWarning, match=f"10 of {tenth} micro-batches.*raise max_num_documents") as caught:
            list(itertools.islice(batches, 50))
        assert len(caught) == 1

    def test_bare_tokens_need_an_eos(self, tmp_path):
        bare = write_bare(tmp_path / "bare", np.arange(100, dtype="u2") % 10)
        with pytest.raises(pu.PlastError, match="eos"):
            loader_of(bare)
        data = pu.open_dataset(tmp_path / "bare", dtype="u2", format="raw", eos=9)
        assert next(iter(loader_of(data, shuffle=False))).positions[:12].tolist() == [*range(10), 0, 1]


class TestConfig:
    @pytest.mark.parametrize(
        ("fields", "message"),
        [
            ({"rows": 2.5}, "must be a multiple of max_context_length, which is 16. Set it to 48"),
            ({"max_num_documents": 1}, "a micro-batch has 2 rows"),
            ({"too_many_documents": "drop"}, "too_many_documents"),
            ({"loader_arguments": {"batch_size": 4}}, "num_tokens_per_microbatch_per_dp_rank"),
            ({"loader_arguments": {"seed": 4}}, "DataLoader.Config"),
        ],
    )
    def test_mistakes_are_named(self, data, fields, message):
        with pytest.raises(pu.PlastError, match=message):
            loader_of(data, **fields)

    def test_only_the_data_parallel_rank_counts(self, data, monkeypatch):
        """The ranks of tensor, context or pipeline parallelism share one, and must get the same rows."""
        alone = rows_of(loader_of(data), 3)
        monkeypatch.setenv("RANK", "1")
        monkeypatch.setenv("WORLD_SIZE", "2")
        assert rows_of(loader_of(data), 3) == alone

    def test_a_text_stream_is_refused(self, tmp_path):
        (tmp_path / "a.jsonl").write_text('{"text": "Some text."}\n')
        with pytest.raises(pu.PlastError, match="TextStream"):
            loader_of(pu.TextStream(tmp_path / "a.jsonl", tokenizer="bytes"))

    def test_it_can_be_copied_and_logged_without_its_credentials(self, data):
        config = DataLoader.Config(data=data, loader_arguments={"storage_options": {"secret": "dummy"}, **BEST_FIT})
        logged = json.loads(json.dumps(copy.deepcopy(config).to_dict()))
        assert (logged["data"], logged["loader_arguments"]) == (repr(data), BEST_FIT)
        assert "storage_options" in config.loader_arguments


class TestStates:
    def carry_over(self, folder, before, after):
        dcp.save({"dataloader": before}, checkpoint_id=folder)
        dcp.load({"dataloader": after}, checkpoint_id=folder)
        return after

    def test_a_history_that_grows_loads_into_new_loaders_on_other_ranks(self, data, tmp_path):
        loader, rows = loader_of(data), []
        for number, (ranks, size) in enumerate([(2, 3), (1, 1), (3, 2), (1, 5)]):
            loaders = [loader_of(data, rank, ranks, size) for rank in range(ranks)]
            loaders = [self.carry_over(tmp_path / f"{number}-{i}", loader, own) for i, own in enumerate(loaders)]
            rows += [row for _ in range(4) for loader in loaders for row in rows_of(loader, 1)]
            loader = loaders[-1]
        assert rows == rows_of(loader_of(data, rows=1), 72)  # into the second epoch
        assert len(loader.loader.state_dict()["history"]) >= 4

    def test_appended_data_comes_in_the_next_epoch(self, tmp_path):
        folder = tmp_path / "tokens"
        pretokenize(iter(["o" * 15] * 21), folder)
        before = loader_of(folder, rows=1, loader_arguments=BEST_FIT)
        rows = rows_of(before, 5)
        pretokenize(iter(["n" * 15] * 7), folder, append=True)
        for number in range(2):  # the second state holds both sizes, which a new loader's does not
            after = loader_of(folder, rows=1, loader_arguments=BEST_FIT)
            before = self.carry_over(tmp_path / str(number), before, after)
            rows += rows_of(before, [6, 38][number])
        letters = [chr(row[0]) for row in rows]
        assert letters[:21] == ["o"] * 21 and sorted(letters[21:]) == ["n"] * 7 + ["o"] * 21

    def test_a_mixtures_file_resumes_under_other_weights(self, tmp_path):
        for name in "ab":
            pretokenize(iter([name * 15] * 50), tmp_path / name)

        def mixing(a, b):
            sources = [
                f'[sources.{name}]\npath = "{name}"\nweight = {weight}\n'
                for name, weight in zip("ab", (a, b), strict=True)
            ]
            (tmp_path / "mix.toml").write_text("".join(sources))
            return loader_of(tmp_path / "mix.toml")

        before = mixing(1, 0)
        rows = rows_of(before, 3)
        after = self.carry_over(tmp_path / "checkpoint", before, mixing(0, 1))
        assert [chr(row[0]) for row in rows + rows_of(after, 2)] == ["a"] * 6 + ["b"] * 4
        assert after.loader.position == 10

    def test_one_epoch_does_not_begin_again_after_a_resume_at_its_end(self, data):
        before = loader_of(data, repeat=False)
        rows_of(before, len(before.loader))
        for _ in range(2):  # before and after the loop has noticed its end
            after = loader_of(data, repeat=False)
            after.load_state_dict(before.state_dict())
            assert list(after) == list(before) == []

    def test_an_empty_state_changes_nothing(self, data):
        loader = loader_of(data)
        rows = rows_of(loader, 1)
        loader.load_state_dict({})
        assert rows + rows_of(loader, 1) == rows_of(loader_of(data), 2)

    def test_other_states_are_refused(self, data, tmp_path):
        foreign = {"version": 1, "dp_world_size": 1, "dp_rank_0": {"next_index": 4}}
        with pytest.raises(pu.PlastError, match="exclude_from_loading"):
            loader_of(data).load_state_dict(foreign)
        with pytest.raises(
            dcp.CheckpointException, match=r"Missing key in checkpoint state_dict: dataloader\.plast_uring"
        ):
            self.carry_over(tmp_path, foreign, loader_of(data))
        with pytest.raises(pu.PlastError, match="seed"):
            loader_of(data, seed=1).load_state_dict(loader_of(data).state_dict())


class TestValidation:
    def passes(self, config, ranks=1, pipeline=None):
        """What each rank's validator reads, up to 100 micro-batches."""
        given = dict.fromkeys(["tokenizer", "loss_fn", "metrics_processor"])
        given |= {"seq_len": CONTEXT, "num_tokens_per_microbatch": ROWS * CONTEXT, "dp_world_size": ranks}
        given["parallelism"] = SimpleNamespace(num_pp_microbatches=pipeline)
        given["parallelism_context"] = SimpleNamespace(pp_enabled=bool(pipeline))
        loaders = [build(config.build(dp_rank=rank, **given).dl_config, rank, ranks) for rank in range(ranks)]
        return [list(itertools.islice(loader, 100)) for loader in loaders]

    @pytest.mark.parametrize(("ranks", "pipeline", "steps"), [(1, None, -1), (3, None, 1000), (4, 5, -1), (31, 2, -1)])
    def test_each_sample_comes_once_and_all_ranks_end_together(self, data, ranks, pipeline, steps):
        passes = self.passes(Validator.Config(steps=steps, dataloader=DataLoader.Config(data=data)), ranks, pipeline)
        assert sorted(trained(itertools.chain(*passes))) == pairs_in(DOCUMENTS)
        assert sum(batch.loss_token_counts for own in passes for batch in own) == len(pairs_in(DOCUMENTS))
        (length,) = set(map(len, passes))
        assert length % (pipeline or 1) == 0

    def test_a_mixture_ends_only_without_weights(self, data):
        sources = dict(zip("ab", data.split(1, 1), strict=True))
        (batches,) = self.passes(Validator.Config(dataloader=DataLoader.Config(data=pu.Mixture(sources))))
        assert sorted(trained(batches)) == pairs_in(DOCUMENTS)
        endless = DataLoader.Config(data=pu.Mixture(sources, {"a": 1, "b": 2}))
        with pytest.raises(pu.PlastError, match="never ends"):
            self.passes(Validator.Config(dataloader=endless))
        assert len(self.passes(Validator.Config(steps=100, dataloader=endless))[0]) == 100

    def test_torchtitans_validator_takes_our_loader_but_ours_takes_no_other(self, data):
        (batches,) = self.passes(titan_validator.Validator.Config(dataloader=DataLoader.Config(data=data)))
        assert sorted(trained(batches)) == pairs_in(DOCUMENTS)
        with pytest.raises(pu.PlastError, match=r"not GrainDataLoader\.Config"):
            self.passes(Validator.Config(dataloader=titan.GrainDataLoader.Config(dataset=None)))


class TestTrainer:
    @pytest.fixture
    def folder(self, tmp_path):
        titan_runs.write_assets(tmp_path)
        write_documents(tmp_path / "train", DOCUMENTS)
        write_documents(tmp_path / "held_out", HELD_OUT)
        (tmp_path / "held_out.json").write_text(json.dumps(HELD_OUT))
        return tmp_path

    def launch(self, *arguments, **options):
        return launch(*arguments, **options, preload=["titan_runs"])

    def labels(self, notes):
        return [row for batch in noted(notes) for row in batch]

    def steps(self, folder, count):
        """The labels of the first steps, from a plain loader on one rank."""
        options = {"seq_len": CONTEXT, "batch_size": titan_runs.ROWS_IN_A_STEP, "seed": 5, "order": 2}
        with pu.Loader(folder / "train", **options, repeat=True, mask_boundaries=True) as loader:
            return [targets.tolist() for _, targets in itertools.islice(loader, count)]

    def test_a_run_killed_on_two_ranks_goes_on_on_one(self, folder):
        self.launch(titan_runs.train, folder, "killed", 9, 3, ranks=2, killed=True)
        (alone,) = self.launch(titan_runs.train, folder, "resumed", 9, ranks=1)

        steps = self.steps(folder, 9)
        assert [self.labels(folder / f"killed/train{step}") for step in range(3)] == steps[:3]
        assert [self.labels(folder / f"resumed/train{step}") for step in range(9)] == [[], [], *steps[2:]]
        for notes in ("killed/validation1", "killed/validation3", "resumed/validation9"):
            labels = [label for row in self.labels(folder / notes) for label in row if label != -100]
            assert sorted(labels) == [label for _, label in pairs_in(HELD_OUT)]

        def loss(name):
            return pytest.approx(json.loads((folder / f"{name}.json").read_text()), rel=1e-4)

        assert loss("killed/loss3").expected == loss("resumed/loss3")
        assert loss("killed/validation3").expected == loss("resumed/validation3")
        assert alone == loss("resumed/validation9")

    def test_the_recipes_in_the_docs_train(self, folder):
        pretokenize(iter(f"Document number {number}." for number in range(3000)), folder / "tokens")
        write_native(folder / "chats", *conversations(1, 60, 80))
        code = "\n".join(code_of("docs/trainers/torchtitan.md"))
        (folder / "my_recipes.py").write_text(code)
        names = re.findall(r"^def (\w+)", code, re.MULTILINE)
        assert self.launch(titan_runs.train_recipes, folder, names, ranks=1) == [[2 * ROWS] * 4]
