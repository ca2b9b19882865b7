import sys
from types import SimpleNamespace

import pytest
from helpers import raises

from plast_uring.loader.ranks import find_rank

TORCHRUN = {"RANK": "2", "WORLD_SIZE": "4"}


def set_all(monkeypatch, environment):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize(
    ("environment", "given", "expected"),
    [
        ({}, (None, None), (0, 1)),
        ({"SLURM_NTASKS": "1"}, (None, None), (0, 1)),
        ({"PMIX_RANK": "0"}, (None, None), (0, 1)),
        (TORCHRUN | {"PALS_RANKID": "2"}, (None, None), (2, 4)),
        (TORCHRUN, (None, None), (2, 4)),
        (TORCHRUN | {"SLURM_NTASKS": "8"}, (None, 4), (2, 4)),
        (TORCHRUN, (0, 2), (0, 2)),
        (TORCHRUN, (None, 1), (0, 1)),
        ({"SLURM_NTASKS": "8"}, (5, 8), (5, 8)),
    ],
)
def test_ranks_are_found(monkeypatch, environment, given, expected):
    set_all(monkeypatch, environment)
    assert find_rank(*given) == expected


@pytest.mark.parametrize(
    ("environment", "given", "words"),
    [
        ({"SLURM_NTASKS": "8"}, (None, None), "SLURM_NTASKS"),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, (None, None), "OMPI_COMM_WORLD_SIZE"),
        ({"PMIX_RANK": "1"}, (None, None), "PMIX_RANK"),
        ({"PALS_RANKID": "3"}, (None, None), "PALS_RANKID"),
        ({"WORLD_SIZE": "2"}, (None, None), "only one"),
        ({"RANK": "1"}, (None, None), "only one"),
        ({"RANK": "one", "WORLD_SIZE": "2"}, (None, None), "'one'"),
        ({}, (None, 4), "no rank"),
        ({}, (1, None), "no world_size"),
        (TORCHRUN, (None, 2), "no rank"),
    ],
)
def test_a_doubtful_rank_is_an_error(monkeypatch, environment, given, words):
    set_all(monkeypatch, environment)
    with raises(ValueError, words, "Pass both"):
        find_rank(*given)


@pytest.mark.parametrize(("started", "expected"), [(True, (1, 3)), (False, (2, 4))])
def test_a_started_process_group_beats_the_environment(monkeypatch, started, expected):
    set_all(monkeypatch, TORCHRUN)
    calls = dict(
        is_available=lambda: True, is_initialized=lambda: started, get_rank=lambda: 1, get_world_size=lambda: 3
    )
    monkeypatch.setitem(sys.modules, "torch.distributed", SimpleNamespace(**calls))
    assert find_rank(None, None) == expected
