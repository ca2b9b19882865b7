"""torch on the CPU: tensors, `TokenDataset`, and the state in torch's own checkpoints."""

import copy
import gc
import itertools

import numpy as np
import pytest
from helpers import ids, needs, raises, take, write_bare

import plast_uring as pu

torch = needs("torch")
from torch.utils.data import DataLoader  # noqa: E402

from plast_uring.torch import TokenDataset  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|worker processes|set_vital)")
OPTIONS = {"seq_len": 100, "batch_size": 9, "backend": "mmap", "output": ["sample_ids", "targets"]}  # 11 steps


def epochs(data, count, **options):
    loader = pu.Loader(data, **OPTIONS, **options)
    return [ids(loader) for _ in range(count)]


@pytest.mark.parametrize(
    ("dtype", "expected"), [(None, torch.int64), (torch.int32, torch.int32), ("stored", torch.uint16)]
)
def test_tensors_equal_numpy_and_belong_to_the_caller(counting, config, dtype, expected):
    options = {"seq_len": 50, "batch_size": 4, "shuffle": False, "copy": False, "config": config}
    with pu.Loader(counting, framework="torch", dtype=dtype, **options) as loader:
        batches = list(loader)
        for inputs, targets in batches:
            assert inputs.dtype == targets.dtype == expected and inputs.is_contiguous() and targets.is_contiguous()
            inputs.zero_()
        assert loader.batch_at(1)[0][0, 0] == 200
    assert torch.cat([targets for _, targets in batches]).flatten().tolist() == list(range(1, 10_001))


@pytest.mark.parametrize("device", ["meta", "gpu", 1.5])
def test_other_devices_are_refused(counting, device):
    with raises(ValueError, "'cpu'"):
        pu.Loader(counting, framework="torch", device=device, **OPTIONS)


@pytest.mark.parametrize(
    ("workers", "method", "persistent"),
    [(0, None, False), (2, "fork", False), (3, "fork", True), (2, "spawn", True)],
)
def test_batches_come_once_each_and_in_order(counting, workers, method, persistent):
    dataset = TokenDataset(counting, drop_last=False, **OPTIONS)
    batches = DataLoader(
        dataset, batch_size=None, num_workers=workers, multiprocessing_context=method, persistent_workers=persistent
    )
    expected = epochs(counting, 6, drop_last=False)
    assert len(batches) == 12
    assert [ids(batches), ids(batches)] == expected[:2]
    dataset.set_epoch(4)
    assert [ids(batches), ids(batches)] == expected[4:]
    dataset.set_epoch(0)
    for batch in batches:
        real = batch["sample_ids"] >= 0
        assert batch["targets"][real].equal(batch["sample_ids"][real, None] * 100 + torch.arange(1, 101))


def test_more_workers_than_steps(counting):
    dataset = TokenDataset(counting, **OPTIONS | {"batch_size": 50})
    plain, batches = pu.Loader(counting, **OPTIONS | {"batch_size": 50}), DataLoader(dataset, None, num_workers=3)
    assert [ids(batches) for _ in range(3)] == [ids(plain) for _ in range(3)]


def test_workers_go_on_from_the_parent_and_the_parent_from_them(counting):
    dataset, expected = TokenDataset(counting, **OPTIONS), epochs(counting, 2)
    assert ids(itertools.islice(dataset, 3)) + ids(DataLoader(dataset, None, num_workers=2)) == expected[0]
    with raises(ValueError, "StatefulDataLoader"):
        dataset.state_dict()
    assert ids(copy.deepcopy(TokenDataset(counting, **OPTIONS))) == expected[0]
    assert ids(dataset) == expected[1]


def test_a_loop_of_workers_that_is_left_early_is_never_repeated_in_silence(counting):
    for repeat, outcome in ((True, raises(ValueError, "endless")), (False, pytest.warns(match="left early"))):
        dataset = TokenDataset(counting, repeat=repeat, **OPTIONS)
        next(iter(DataLoader(dataset, None, num_workers=2, prefetch_factor=1)))
        with outcome:
            assert ids(dataset) == epochs(counting, 2)[1]


@pytest.mark.parametrize("repeat", [False, True])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_dataloader_resumes_exactly(counting, workers, repeat):
    def make():
        return stateful(counting, workers, repeat=repeat)

    expected = ids(take(pu.Loader(counting, repeat=repeat, **OPTIONS), 36))
    loader, states = make(), []
    for batch in itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), 23):
        assert batch["sample_ids"].tolist() == expected[len(states)]
        states.append(copy.deepcopy(loader.state_dict()))
    for done in (1, 4, 10, 11, 12, 21, 22):
        resumed = make()
        resumed.load_state_dict(states[done - 1])
        assert ids(take(resumed, 14)) == expected[done : done + 14], done


def test_workers_resume_on_grown_data_only_where_they_agree(tmp_path):
    tokens = np.arange(14_000, dtype="u2")
    old, new = write_bare(tmp_path / "old", tokens[:10_000]), write_bare(tmp_path / "new", tokens, [10_000])
    loader, alone = stateful(old, 2, repeat=True), pu.Loader(old, repeat=True, **OPTIONS)
    states = [copy.deepcopy(loader.state_dict()) for _ in itertools.islice(loader, 4)]
    take(alone, 4)
    grown, resumed = pu.Loader(new, repeat=True, **OPTIONS), stateful(new, 2, repeat=True)
    grown.load_state_dict(alone.state_dict())
    resumed.load_state_dict(states[3])
    assert ids(take(resumed, 20)) == ids(take(grown, 20))
    worker = TokenDataset(new, repeat=True, **OPTIONS)._loader
    take(alone, 7)
    with raises(ValueError, "could disagree"):
        worker.load_turn(alone.state_dict(), 2)


def test_epochs_of_workers_count_as_steps(counting):
    dataset = TokenDataset(counting, **OPTIONS)
    list(DataLoader(dataset, None, num_workers=2))
    dataset.set_epoch(1)
    assert len(dataset.state_dict()["history"]) == 1


def test_set_epoch_after_workers_never_repeats_in_silence(counting):
    dataset, expected = TokenDataset(counting, **OPTIONS), epochs(counting, 2)
    batches = DataLoader(dataset, None, num_workers=2, prefetch_factor=1)
    assert [(dataset.set_epoch(epoch), ids(batches))[1] for epoch in (0, 0, 1, 0)] == [expected[0], [], *expected[::-1]]
    next(iter(batches))
    with pytest.warns(match="epoch 1 come again"):
        dataset.set_epoch(1)
    endless = TokenDataset(pu.Mixture({"a": counting}, {"a": 1}), **OPTIONS)
    next(iter(DataLoader(endless, None, num_workers=2)))
    with raises(ValueError, "endless"):
        endless.set_epoch(1)


def stateful(data, workers, **options):
    needs("torchdata")
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(TokenDataset(data, **OPTIONS | options), None, num_workers=workers)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_state_from_the_last_step_does_not_bring_the_next_epoch_twice(counting, workers):
    before, after = stateful(counting, workers), stateful(counting, workers)
    take(before, 11)
    after.load_state_dict(before.state_dict())
    assert [(after.dataset.set_epoch(epoch), ids(after))[1] for epoch in (0, 1)] == [[], epochs(counting, 2)[1]]


def test_the_states_of_workers_fit_only_the_same_steps(counting, monkeypatch):
    monkeypatch.setattr(torch.utils.data._utils, "MP_STATUS_CHECK_INTERVAL", 0.1)  # the wait for a failed worker

    def make(weight=1, **options):
        return stateful(pu.Mixture({"a": counting, "b": counting}, {"a": 1, "b": weight}), 2, **options)

    before = make(batch_size=3, rank=0, world_size=3)
    take(before, 3)
    same, *others = make(), make(batch_size=3), make(weight=2)
    for after in (same, *others):
        after.load_state_dict(copy.deepcopy(before.state_dict()))
    assert ids(take(same, 4)) == ids(take(make(), 7))[3:]
    for after in others:
        with pytest.raises(Exception, match="global batch size and weights"):
            take(after, 1)
    gc.collect()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("kind", [pu.Loader, TokenDataset])
def test_the_state_goes_through_a_distributed_checkpoint(counting, tmp_path, kind):
    import torch.distributed.checkpoint as checkpoint

    before, after = kind(counting, shuffle="block", block_samples=3, **OPTIONS), kind(counting, **OPTIONS)
    take(before, 15)
    checkpoint.save({"data": before}, checkpoint_id=tmp_path)
    checkpoint.load({"data": after}, checkpoint_id=tmp_path)
    assert ids(take(after, 20)) == ids(take(before, 20))


def test_accelerate_may_not_split_the_batches_again(counting):
    needs("accelerate")
    from accelerate.data_loader import prepare_data_loader

    batches = DataLoader(TokenDataset(counting, rank=0, world_size=2, **OPTIONS), batch_size=None)
    with raises(ValueError, "accelerator.prepare"):
        next(iter(prepare_data_loader(batches, num_processes=2, process_index=0, dispatch_batches=False)))
    alone = TokenDataset(counting, **OPTIONS)
    state, prepared = alone.state_dict(), prepare_data_loader(DataLoader(alone, None), dispatch_batches=False)
    assert [ids(prepared), ids(prepared)] == epochs(counting, 2)
    with raises(ValueError, "would skip one"):
        alone.state_dict()
    alone.load_state_dict(state)
    with raises(ValueError, "undo the loaded state"):
        ids(prepared)


def test_a_loader_made_before_the_process_group_is_refused(counting, monkeypatch):
    early, told = pu.Loader(counting, **OPTIONS), pu.Loader(counting, rank=0, world_size=1, **OPTIONS)
    for name, value in (("is_initialized", True), ("get_rank", 0), ("get_world_size", 2)):
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    with raises(ValueError, "rank 0 of 1", "rank 0 of 2"):
        iter(early)
    assert np.size(ids(told)) == 99


@pytest.mark.parametrize("names_the_epoch", [False, True])
def test_workers_refuse_a_dataset_made_before_the_process_group(counting, monkeypatch, names_the_epoch):
    early = TokenDataset(counting, **OPTIONS)
    if names_the_epoch:
        early.set_epoch(0)
    for name, value in (("is_initialized", True), ("get_rank", 0), ("get_world_size", 2)):
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    batches = iter(DataLoader(early, None, num_workers=1, multiprocessing_context="fork"))
    with pytest.raises(Exception, match="rank 0 of 1"):
        next(batches)
    batches._shutdown_workers()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("named", [None, 0, 3])
def test_a_state_from_the_end_of_an_epoch_that_was_named_before_gives_its_empty_rest(counting, workers, named):
    before, dataset = pu.Loader(counting, **OPTIONS), TokenDataset(counting, **OPTIONS)
    take(before, 11)
    if named is not None:
        dataset.set_epoch(named)
    dataset.load_state_dict(before.state_dict())
    assert ids(DataLoader(dataset, None, num_workers=workers)) == ([] if named == 0 else epochs(counting, 2)[1])


def test_a_loader_inside_a_dataloader_says_what_to_do_and_is_no_map_style_dataset(counting):
    loader = pu.Loader(counting, **OPTIONS)
    with raises(TypeError, "whole batches", "plast_uring.adapters.transformers.Trainer", "in place of the DataLoader"):
        next(iter(DataLoader(loader, batch_size=2)))
    assert not hasattr(loader, "__getitem__") and not hasattr(loader, "column_names") and loader.position == 0
