"""Bad networks, data that changes, shared caches and credentials."""

import collections
import gc
import json
import logging
import re
import shutil
import ssl
import subprocess
import time
import traceback
from pathlib import Path

import foreign
import numpy as np
import pytest
from effort import IN_FULL
from helpers import contents, counting_documents, python_command, raises, write_bare, write_documents
from servers import on

import plast_uring as pu
from plast_uring.dataset.blocks import ranges
from plast_uring.files.remote import retrying, urls
from plast_uring.files.remote.client import Client
from plast_uring.files.remote.store import Range
from plast_uring.tools.bench.web_server import WebServer

SHAPE = {"seq_len": 64, "batch_size": 2, "block_samples": 16, "backend": "mmap", "output": "tokens"}
TOKENS = 2**14
RANK = """
    import json, sys, plast_uring as pu
    print(flush=True), input()
    with pu.Loader(sys.argv[1], storage_options=json.loads(sys.argv[2]), **json.loads(sys.argv[3])) as loader:
        print(sum(int(batch.sum()) for batch in loader))
"""


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(retrying, "_FIRST_PAUSE_S", 0.002)


def put(site, tmp_path, first=1):
    shutil.rmtree(tmp_path / "local", ignore_errors=True)
    write_documents(tmp_path / "local", counting_documents([TOKENS // 8] * 8, first), [3])
    return site.put(tmp_path / "local")


def loader_of(site, url, **settings):
    return pu.Loader(url, storage_options=site.options, config=pu.Config(**settings), **SHAPE)


def epoch(loader):
    with loader:
        return sorted(np.concatenate(list(loader), None).tolist())


def counting(first=1):
    return list(range(first, first + TOKENS))


def is_block(request):
    return "range: bytes" in request.head.lower() and "bytes=0-0" not in request.head


def start(site, url, **options):
    command = python_command(RANK, url, json.dumps(site.options), json.dumps(SHAPE | options))
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def release(ranks):
    for rank in ranks:
        rank.stdout.readline()
    for rank in ranks:
        print(file=rank.stdin, flush=True)


def cache_bytes(folder):
    return sum(path.stat().st_size for path in Path(folder).glob("entries-*/*"))


@on()
def test_each_request_is_cut_then_refused_then_dropped(site, tmp_path):
    url, tries = put(site, tmp_path), collections.Counter()

    def fault(request):
        key = request.target.partition("X-Amz")[0], request.head.lower().partition("range:")[2][:20]
        tries[key] += 1
        return {1: "cut", 2: 503, 3: "drop"}.get(tries[key])

    site.proxy.fault = fault
    assert epoch(loader_of(site, url)) == counting()
    assert max(tries.values()) >= 4


@on("s3", "http")
def test_a_true_404_fails_at_once_and_no_part_of_a_block_is_kept(site, tmp_path):
    url = put(site, tmp_path)
    data = pu.open_dataset(url, storage_options=site.options, config=pu.Config(fetch_retries=2))
    site.proxy.fault = lambda request: "cut"
    with raises(ConnectionError, f"{url}/shard_00000.bin", "3 tries"):
        data.read(0, 10)
    assert not [path for path in Path(pu.Config().cache_dir).rglob("*") if ".block" in path.name]
    site.proxy.fault = lambda request: None
    assert data.read(0, 10).tolist() == counting()[:10]
    site.remove("data/shard_00001.bin")
    site.proxy.take()
    with raises(FileNotFoundError, f"{url}/shard_00001.bin", "404"):
        data.read(TOKENS - 1, TOKENS)
    assert len(site.proxy.take()) == 1


def test_a_silent_server_times_out(site):
    site.proxy.fault = lambda request: "hang"  # no request is answered, so any timeout ends the same way
    with raises(ConnectionError, "timed out", "fetch_timeout"):
        loader_of(site, site.url, fetch_timeout=0.05, fetch_retries=1)


def test_a_failed_step_can_be_taken_again(site, tmp_path):
    with loader_of(site, put(site, tmp_path), fetch_retries=1) as loader:
        site.proxy.fault = lambda request: 503
        with raises(ConnectionError, "503", "fetch_retries"):
            next(iter(loader))
        site.proxy.fault = lambda request: None
        assert epoch(loader) == counting()


@on()
def test_retry_after_is_heeded(site, tmp_path):
    url, site.proxy.retry_after = put(site, tmp_path), "0.4"
    site.proxy.fault = lambda request: 429 if len(site.proxy.requests) == 1 else None
    pu.open_dataset(url, storage_options=site.options)
    first, second, *_ = site.proxy.take()
    assert second.at - first.at >= 0.4


@on("hub")
def test_ranks_wait_out_a_429_and_share_the_listing_and_each_block(site, tmp_path):
    url = put(site, tmp_path)
    epoch(loader_of(site, url, cache_dir=tmp_path / "alone"))
    alone = sum(request.is_listing for request in site.proxy.take())
    site.proxy.fault = lambda request: 429 if len(site.proxy.requests) == 1 else None
    release(ranks := [start(site, url, seed=rank) for rank in range(8 if IN_FULL else 3)])
    assert [int(rank.communicate()[0]) for rank in ranks] == [sum(counting())] * len(ranks)
    requests = site.proxy.take()
    assert sum(request.is_listing for request in requests) == alone + 1
    manifest_bytes = (tmp_path / "local/manifest.json").stat().st_size
    assert sum(request.bytes for request in requests if is_block(request)) == 2 * TOKENS + manifest_bytes


def test_a_killed_process_leaves_nothing_in_the_way(site, tmp_path):
    url = put(site, tmp_path)
    site.proxy.fault = lambda request: "hang" if ".bin" in request.target else None
    with start(site, url) as rank:
        release([rank])
        while not any(".bin" in request.target for request in site.proxy.requests):
            assert rank.poll() is None
            time.sleep(0.01)
        rank.kill()
    site.proxy.fault = lambda request: None
    assert epoch(loader_of(site, url)) == counting()
    assert not list(Path(pu.Config().cache_dir).rglob("*.part"))


@on()
def test_replaced_data_is_seen_by_a_new_run_and_never_blended(site, tmp_path):
    url = put(site, tmp_path)
    assert epoch(loader_of(site, url)) == counting()
    running = pu.open_dataset(url, storage_options=site.options, config=pu.Config(cache_dir=tmp_path / "other"))
    assert running.read(0, 5).tolist() == counting()[:5]
    put(site, tmp_path, first=20_000)
    assert epoch(loader_of(site, url)) == counting(20_000)
    if site.kind == "hub":  # it stays at its commit
        assert running.read(0, TOKENS).tolist() == counting()
    else:
        with raises(ValueError, url, "replaced"):
            running.read(0, TOKENS)


@on("s3", "http", "memory")
def test_a_plan_of_packed_rows_does_not_outlive_its_index(site, tmp_path):
    for number, lengths in enumerate([[3, 5, 8], [8, 3, 5]]):  # the same tokens, and files of the same sizes
        write_documents(tmp_path / str(number), counting_documents(lengths))
        options = {"seq_len": 8, "batch_size": 3, "packing": "pad", "shuffle": False, "output": ["segment_ids"]}
        (batch,) = pu.Loader(site.put(tmp_path / str(number)), storage_options=site.options, **options)
        assert (batch["segment_ids"] > 0).sum(1).tolist() == lengths


@on("s3", "memory")
def test_a_shard_without_a_manifest_is_pinned_too(site, tmp_path):
    write_bare(tmp_path / "local", np.zeros(100, "u2"))
    running = pu.open_dataset(site.put(tmp_path / "local"), dtype="u2", format="raw", storage_options=site.options)
    write_bare(tmp_path / "local", np.ones(100, "u2"))
    site.put(tmp_path / "local")
    with raises(ValueError, "part_0.bin", "replaced"):
        running.read(0, 100)


@on()
def test_a_full_cache_works_offline(site, tmp_path):
    url = put(site, tmp_path)
    assert epoch(loader_of(site, url)) == counting()
    site.proxy.fault = lambda request: "drop"
    with pytest.warns(RuntimeWarning, match="last known list"):
        assert epoch(loader_of(site, url)) == counting()


def test_the_cache_keeps_its_limit_and_its_neighbours(site, tmp_path):
    url, folder = put(site, tmp_path), tmp_path / "cache"
    with raises(ValueError, "cache_size", f"at least {2 * (2048 + 16 + 8) + 8}"):
        loader_of(site, url, cache_dir=folder, cache_size=4000)
    with raises(ValueError, "2 lanes", f"at least {4 * (4096 + 32 + 8) + 8}"):  # each block is two requests
        pu.Loader(url, config=pu.Config(cache_size=9000, fetch_size=4096), **SHAPE | {"block_samples": 64})
    (mine := folder / "entries-v1" / "notes.txt").write_text("mine")
    assert epoch(loader_of(site, url, cache_dir=folder, cache_size=9000)) == counting()
    assert cache_bytes(folder) <= 9000 + len(mine.read_text())


@on()
def test_credentials_are_sent_and_never_shown_or_kept(site, tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "urllib3")
    url, options, sent = put(site, tmp_path), site.options, "Credential=hush"
    if site.kind == "http":
        url, sent = url.replace("://", "://user:hush@") + "?token=hush", "token=hush"
    elif site.kind == "hub":
        options, site.server.token, sent = options | {"token": "hush"}, "hush", "Bearer hush"
    else:
        options = options | {"key": "hush", "secret": "hush", "token": "hush"}
    data = pu.open_dataset(url, storage_options=options, config=pu.Config(fetch_retries=0))
    shown = [repr(data), json.dumps((loader := pu.Loader(data, **SHAPE)).state_dict())]
    assert all(sent in request.head for request in site.proxy.take())
    for fault in (403, 503, "drop"):
        site.proxy.fault = lambda request, fault=fault: fault
        with raises(OSError, "shard_00000.bin") as caught:
            data.read(0, 1)
        shown += traceback.format_exception(caught.value)
    site.proxy.fault = lambda request: None
    assert epoch(loader) == counting()
    assert "hush" not in "".join(shown) + caplog.text + repr(contents(Path(pu.Config().cache_dir)))
    if site.kind != "hub":  # other credentials find the same blocks
        site.proxy.take()
        assert epoch(loader_of(site, url.replace("hush", "other"))) == counting()
        assert not any(map(is_block, site.proxy.take()))


@on("s3")
def test_a_bucket_that_takes_no_signed_links(site, tmp_path):
    url = put(site, tmp_path)
    site.proxy.fault = lambda request: 403 if "X-Amz-Signature" in request.target else "whole"
    assert epoch(loader_of(site, url)) == counting()


@pytest.mark.parametrize(("site", "cache_size"), [("s3", "1GiB"), ("hub", 12_000)], indirect=["site"])
def test_a_mirror_that_ignores_ranges(site, tmp_path, cache_size):
    url, site.proxy.fault = put(site, tmp_path), lambda request: "whole"
    assert epoch(loader_of(site, url, cache_size=cache_size)) == counting()


@pytest.mark.parametrize("write", [foreign.arrow, foreign.vortex])
def test_a_damaged_copy_of_a_whole_file_is_fetched_again(site, tmp_path, write):
    (tmp_path / "local").mkdir()
    write(tmp_path / "local", [documents := foreign.documents(100, length=50)])
    url = site.put(tmp_path / "local")
    pu.open_dataset(url).read(0, 1)
    (whole,) = Path(pu.Config().cache_dir).rglob("*.whole")
    with open(whole, "r+b") as file:
        file.seek(whole.stat().st_size // 2)
        file.write(bytes(1000))
    for block in Path(pu.Config().cache_dir).rglob("*.block*"):
        block.unlink()
    assert np.array_equal(pu.open_dataset(url).read(0, 5000), foreign.joined(documents))


def test_a_cut_reply_goes_on_where_it_stopped(site, tmp_path, monkeypatch):
    monkeypatch.setattr(ranges, "_PART_BYTES", 1000)
    write_bare(tmp_path / "local", np.arange(4000, dtype="u2"))
    data = pu.open_dataset(site.put(tmp_path / "local"), dtype="u2", format="raw")
    site.proxy.take()
    site.proxy.fault = lambda request: "cut" if len(site.proxy.requests) < 3 else "whole"
    assert data.read(0, 4000).tolist() == list(range(4000))
    starts = [re.search("bytes=([0-9]+)", request.head)[1] for request in site.proxy.take()]
    assert starts == ["0", "4000"] + ["6000"] * 3


def test_a_file_that_is_replaced_between_two_parts_of_a_block(site, tmp_path, monkeypatch):
    monkeypatch.setattr(ranges, "_PART_BYTES", 1000)
    write_bare(tmp_path / "local", np.zeros(4000, "u2"))
    data = pu.open_dataset(site.put(tmp_path / "local"), dtype="u2", format="raw")

    def fault(request):
        if "bytes=0-" in request.head:
            return "cut"
        write_bare(tmp_path / "new", np.ones(4000, "u2"))
        (tmp_path / "new/part_0.bin").replace(site.folder / "data/part_0.bin")

    site.proxy.fault = fault
    with raises(ValueError, "part_0.bin", "replaced"):
        data.read(0, 4000)
    assert not list(Path(pu.Config().cache_dir).rglob("*.block*"))


def test_a_server_that_ignores_ranges_and_always_cuts_is_given_up(site, tmp_path):
    site.server.ranges = False
    write_bare(tmp_path / "local", np.zeros(2**19, "u2"))
    config = pu.Config(cache_size=2**20, fetch_retries=2)
    data = pu.open_dataset(site.put(tmp_path / "local"), dtype="u2", format="raw", config=config)
    site.proxy.fault = lambda request: "cut" if len(site.proxy.requests) < 50 else None
    with raises(ConnectionError, "3 tries"):
        data.read(2**19 - 1, 2**19)


def test_an_interrupted_opening_keeps_the_listing_for_work_offline(site, tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    url = put(site, tmp_path)
    assert epoch(loader_of(site, url)) == counting()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("plast_uring.files.remote.store.attempt", interrupt)
        pu.open_dataset(url)
    site.proxy.fault = lambda request: "drop"
    with pytest.warns(RuntimeWarning, match="last known list"):
        assert epoch(loader_of(site, url)) == counting()


@pytest.mark.parametrize("name", ["download?key=", "get.php?token=", "tokens.bin?set=", "tokens.bin?sha="])
def test_files_that_a_query_chooses_are_not_confused(site, monkeypatch, name):
    monkeypatch.setattr(
        "plast_uring.tools.bench.web_server._version", lambda path: "same"
    )  # as with equal times and sizes
    for value in (1, 2):
        (site.folder / name.partition("?")[0]).write_bytes(np.full(8, value, "u2").tobytes())
        assert pu.open_dataset(f"{site.url}/{name}{value}", dtype="u2", format="raw").read(0, 8).tolist() == [value] * 8
    with raises(ValueError, "different queries"):
        pu.open_dataset([f"{site.url}/{name}1", f"{site.url}/{name}2"], dtype="u2", format="raw")


@pytest.mark.parametrize("password", ["hush", "a/hush", "hush#1", "hush?x", "a@hush"])
@pytest.mark.parametrize("place", ["https://host:8/a@b", "sftp://host/a@b"])
def test_no_part_of_a_password_is_left_in_an_address(place, password):
    assert urls.split(place.replace("://", f"://user:{password}@")) == (place, f"user:{password}", "")
    assert urls.split(place) == (place, "", "")


def test_signatures_do_not_name_cache_entries():
    assert urls.without_signature("sv=1&se=2&sp=r&skoid=3&sig=4&version=5") == ["version=5"]
    for query in ("X-Amz-Credential=1&X-Amz-Signature=2", "Expires=1&Signature=2&Key-Pair-Id=3", "AWSAccessKeyId=1"):
        assert not urls.without_signature(query) and not urls.has_token(query)


def test_the_hubs_rate_limit_is_heeded():
    assert retrying.refusal(429, {"ratelimit": '"api";r=0;t=55'}).wait_s == 55
    assert retrying.refusal(503, {"ratelimit": '"api";r=9;t=55'}).wait_s == 0


@on("hub")
def test_a_dataset_keeps_its_indexes_when_a_newer_one_is_opened(site, tmp_path):
    opened = []
    for number, lengths in enumerate([[3, 5, 8], [8, 3, 5]]):
        write_documents(tmp_path / str(number), counting_documents(lengths))
        opened.append(pu.open_dataset(site.put(tmp_path / str(number)), storage_options=site.options))
    assert [len(data.document(0)) for data in opened] == [3, 8]


def test_https(site, tmp_path, monkeypatch):
    if not shutil.which("openssl"):
        pytest.skip("it takes openssl to make a certificate")
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -addext"
    names = ["subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*command.split(), *names], check=True, capture_output=True)
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)
    put(site, tmp_path)
    server = WebServer(site.folder)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"):
        monkeypatch.delenv(name, raising=False)
    with server:
        url = f"https://127.0.0.1:{server.server_port}/data"
        with raises(OSError, url, "not trusted", "SSL_CERT_FILE"):
            pu.open_dataset(url)
        for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"):
            with monkeypatch.context() as patch:
                patch.setenv(name, str(certificate))
                assert epoch(loader_of(site, url, cache_dir=tmp_path / name)) == counting()
        (authorities := tmp_path / "authorities").mkdir()
        shutil.copy(certificate, authorities)
        subprocess.run(["openssl", "rehash", authorities], check=True, capture_output=True)
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(authorities))
        assert epoch(loader_of(site, url, cache_dir=tmp_path / "by folder")) == counting()
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "missing"))
        with raises(OSError, url, "REQUESTS_CA_BUNDLE"):
            pu.open_dataset(url)


def test_a_reply_that_is_dropped_half_read_in_a_cycle_is_closed_quietly(site):
    """As the traceback of an error holds it. An unclosed socket warns, and a warning fails the test."""
    (site.folder / "file").write_bytes(bytes(2**20))
    client = Client(pu.Config())
    assert list(client.read(f"{site.url}/file", {}, Range(0, 1))[0]) == [b"\0"]  # the socket is now the older object
    gc.collect()
    cycle = [client.read(f"{site.url}/file", {}, Range(0, 2**20, 1))[0]]
    assert next(cycle[0]) == b"\0"
    cycle.append(cycle)
    del cycle
    gc.collect()
