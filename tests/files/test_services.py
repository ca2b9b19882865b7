"""Outages, and the ways in which real services differ from a plain server."""

import contextlib
import itertools
import json
import re
import time
from types import SimpleNamespace

import fsspec.implementations.memory
import numpy as np
import pytest
from helpers import counting_documents, pretokenize, raises, write_bare, write_documents, write_jsonl
from servers import NOWHERE, on

import plast_uring as pu
from plast_uring.cli import main
from plast_uring.files.remote import hub, retrying

TOKENS = np.random.default_rng(0).integers(2**16, size=2**19, dtype="u2")
BLOCK = 2**17  # tokens that `read` fetches at a time


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Pauses between tries take no time, and move this clock."""
    state = SimpleNamespace(now=0.0)
    monkeypatch.setattr(retrying, "time", SimpleNamespace(monotonic=lambda: state.now, time=time.time))
    monkeypatch.setattr(retrying, "_pause", lambda seconds: setattr(state, "now", state.now + seconds))
    monkeypatch.setattr(retrying, "_warned_at", float("-inf"))
    return state


@pytest.fixture
def opened(site, tmp_path):
    write_bare(tmp_path / "local", TOKENS)
    url = site.put(tmp_path / "local")

    def open_with(**settings):
        data = pu.open_dataset(
            url, dtype="u2", format="raw", storage_options=site.options, config=pu.Config(**settings)
        )
        if site.proxy:
            site.proxy.take()
        return data

    return open_with


def reads_right(data, block=None):
    start, stop = (0, len(TOKENS)) if block is None else (block * BLOCK, (block + 1) * BLOCK)
    return np.array_equal(data.read(start, stop), TOKENS[start:stop])


@on()
@pytest.mark.parametrize("fault", [503, "drop"])
def test_an_outage_of_a_quarter_of_an_hour_is_outlasted_with_a_warning_each_minute(site, opened, clock, fault):
    data = opened()
    site.proxy.fault = lambda request: fault if clock.now < 900 else None
    with pytest.warns(RuntimeWarning, match="waiting to read .*part_0.bin") as warned:
        assert reads_right(data, 1)
    assert 900 <= clock.now < 931 and 10 <= len(warned) <= 16


@pytest.mark.filterwarnings("ignore:waiting to")
def test_waiting_ends_at_last_and_a_number_of_retries_counts_tries(site, opened, clock):
    patient, counted = opened(), opened(fetch_retries=10)
    site.proxy.fault = lambda request: 503
    with raises(ConnectionError, "503", "fetch_retries"):
        patient.read(0, 1)
    assert 960 <= clock.now < 991
    with raises(ConnectionError, "11 tries"):
        counted.read(0, 1)


@pytest.mark.filterwarnings("ignore:waiting to")
def test_neither_a_mistyped_address_nor_a_listing_that_the_cache_has_is_waited_for_long(site, opened, clock):
    with raises(ConnectionError, "11 tries"):
        pu.open_dataset(f"{NOWHERE}/data")
    assert reads_right(opened())
    site.proxy.fault = lambda request: 503
    with pytest.warns(RuntimeWarning, match="last known list"):
        assert reads_right(opened())
    assert clock.now < 300


def test_a_server_that_trickles_counts_as_silent(site, opened):
    data = opened(fetch_timeout=0.2, fetch_retries=0)
    site.proxy.fault = lambda request: "trickle"
    with raises(ConnectionError, "timed out", "fetch_timeout"):
        data.read(0, 1)


@on("s3", "hub")
def test_replies_that_are_always_cut_add_up(site, opened):
    data, site.proxy.cut_bytes = opened(fetch_retries=1), 50_001
    site.proxy.fault = lambda request: "cut"
    assert reads_right(data, 1)
    starts = re.findall("(?i)range: bytes=([0-9]+)", "".join(request.head for request in site.proxy.take()))
    assert list(map(int, starts)) == list(range(2 * BLOCK, 4 * BLOCK, 50_001))


def test_replies_that_always_stall_add_up(site, opened):
    data, site.proxy.cut_bytes = opened(fetch_timeout=0.2), 200_000
    site.proxy.fault = lambda request: "stall" if len(site.proxy.requests) < 8 else 404
    assert reads_right(data, 1)


@on()
def test_one_reply_that_ignores_its_range_does_not_turn_ranges_off(site, opened):
    data, faults = opened(), ["whole"]
    site.proxy.fault = lambda request: faults.pop() if faults and request.method == "GET" else None
    assert reads_right(data, 1) and not faults
    site.proxy.take()
    assert reads_right(data, 3)
    assert [request.bytes for request in site.proxy.take()] == [2 * BLOCK]


@on("hub")
def test_a_file_is_resolved_once_and_again_when_its_link_expires(site, opened):
    data, site.proxy.delay_s = opened(), 0.02  # so that two threads miss the link together
    for start in (0, 2 * BLOCK):
        site.server.link_serial += 1
        assert np.array_equal(data.read(start, start + 2 * BLOCK), TOKENS[start : start + 2 * BLOCK])
        assert sum("/resolve/" in request.target for request in site.proxy.take()) == 1


@on("hub")
def test_a_renewed_token_is_used(site, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    write_documents(tmp_path / "local", counting_documents([5, 5]), [1])
    url, data = site.put(tmp_path / "local"), None
    for number, token in enumerate(["first", "second"]):
        site.server.token = token
        monkeypatch.setenv("HF_TOKEN", token)
        data = data or pu.open_dataset(url, storage_options=site.options)
        assert data.document(number)[0] == 1 + 5 * number


@pytest.mark.parametrize("url", ["hf://buckets", "hf://buckets/owner/name/tokens"])
def test_a_bucket_of_the_hub_is_refused(url):
    with raises(ValueError, url, "hf://datasets/"):
        pu.open_dataset(url, storage_options={"endpoint": NOWHERE})


@on("hub")
def test_many_files_go_to_the_hub_in_several_commits_and_open_only_after_the_last(site, tmp_path, monkeypatch):
    monkeypatch.setattr(hub.HubStore, "files_at_once", 4)
    write_documents(tmp_path / "local", counting_documents([5] * 6), range(1, 6))
    site.server.commit_files, url, commits = 4, f"{site.url}/out", itertools.count()
    command = ["convert", str(tmp_path / "local"), url, "--to", "plast_uring", "--shard-size", "10", "--overwrite"]
    command += ["--storage-options", json.dumps(site.options)]
    site.proxy.fault = lambda request: 400 if "/commit/" in request.target and next(commits) == 2 else None
    assert main(command)
    with raises(ValueError, "unfinished"):
        pu.open_dataset(url, storage_options=site.options)
    assert not main(command)
    assert pu.open_dataset(url, storage_options=site.options).read(0, 30).tolist() == list(range(1, 31))
    assert ".unfinished" not in site.contents("out")


@on("hub")
def test_the_hubs_limits_are_explained_and_the_work_is_kept(site, tmp_path, monkeypatch):
    corpus, url = write_jsonl(tmp_path / "a.jsonl", ["one", "two"]), f"{site.url}/out"
    with monkeypatch.context() as patch, raises(ValueError, "allows 2 in a folder", "shard_size"):
        patch.setattr(hub.HubStore, "files_in_folder", 2)
        pretokenize(corpus, url, storage_options=site.options)
    site.server.refusal = "Storage quota exceeded, see /settings?token=hush"
    with raises(PermissionError, 'says "Storage quota exceeded, see /settings"'):
        pretokenize(corpus, url, storage_options=site.options)
    site.server.refusal = None
    assert pretokenize(corpus, url, storage_options=site.options).num_documents == 2


@on("s3")
def test_links_are_signed_for_the_region_of_the_bucket(site, opened):
    site.proxy.region = "eu-north-1"
    data = opened()
    assert reads_right(data, 0)
    site.proxy.take()
    assert reads_right(data)
    assert [bool(re.search("eu-north-1.*X-Amz-Signature", r.target)) for r in site.proxy.take()] == [True] * 3


@on("s3")
def test_a_bucket_that_keeps_refusing_links_gets_a_warning(site, opened):
    data = opened(fetch_concurrency=1, cache_size=2**18 + 2**15)
    site.proxy.fault = lambda request: 403 if "X-Amz-Signature" in request.target else None
    with pytest.warns(RuntimeWarning, match="refuses signed links"):
        assert all(reads_right(data, block % 4) for block in range(6))


class AzureError(Exception):
    status_code = 403


@on("memory")
@pytest.mark.parametrize("error", [OSError("Forbidden: b/o\nno storage.objects.get access"), AzureError()])
def test_access_that_google_or_azure_denies_is_not_tried_again(site, opened, monkeypatch, clock, error):
    def deny(*arguments, **options):
        raise error

    data = opened()
    monkeypatch.setattr(fsspec.implementations.memory.MemoryFileSystem, "cat_file", deny)
    with raises(PermissionError, "credentials"):
        data.read(0, 1)
    assert clock.now == 0


@on("memory")
def test_a_file_at_google_is_the_same_until_its_generation_changes(site, opened, monkeypatch):
    kind, facts = fsspec.implementations.memory.MemoryFileSystem, {"generation": "1", "etag": "a"}
    info, ls = kind.info, kind.ls
    monkeypatch.setattr(kind, "info", lambda *arguments: info(*arguments) | facts)
    monkeypatch.setattr(kind, "ls", lambda *arguments, detail: [item | facts for item in ls(*arguments, detail)])
    data, facts["etag"] = opened(), "b"
    assert reads_right(data, 1)
    facts["generation"] = "2"
    with raises(ValueError, "replaced"):
        reads_right(data, 2)


@pytest.mark.parametrize(("no_proxy", "is_direct"), [("example.org, 127.0.0.0/8", True), ("10.0.0.0/8", False)])
def test_no_proxy_may_name_a_network(site, opened, monkeypatch, no_proxy, is_direct):
    monkeypatch.setenv("http_proxy", NOWHERE)
    monkeypatch.setenv("no_proxy", no_proxy)
    with contextlib.nullcontext() if is_direct else raises(ConnectionError):
        assert reads_right(opened(fetch_retries=0))
