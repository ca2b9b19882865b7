"""Tar archives and web archives, which are read without being unpacked."""

import gzip
import io
import json
import lzma
import tarfile

import pytest
from helpers import pretokenize, raises, take, texts_of
from inline import inline_jobs  # noqa: F401
from reading import read, read_skipping

import plast_uring as pu

PICTURE = b"\xff\xd8\xff\xe0 no text"


def tar(members, format=tarfile.PAX_FORMAT):
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w", format=format) as archive:
        for name, content in members.items():
            member, content = tarfile.TarInfo(name), content.encode() if isinstance(content, str) else content
            member.size, member.type = len(content or b""), tarfile.DIRTYPE if content is None else tarfile.REGTYPE
            archive.addfile(member, io.BytesIO(content or b""))
    return out.getvalue()


@pytest.fixture
def write(tmp_path):
    def run(content, name="a.tar"):
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    return run


def test_open_web_text_has_packed_archives_within_an_archive(write, tmp_path):
    texts = [f"Page {n}, café.\n\nMore." for n in range(6)]
    inner = [tar({f"{n}-ab.txt": texts[n] + "\n" for n in range(first, first + 3)}) for first in (0, 3)]
    members = {"owt": None} | {f"owt/urlsf_subset00-{n}_data.xz": lzma.compress(own) for n, own in enumerate(inner)}
    assert read(write(lzma.compress(inner[0]), "subset00-1_data.xz")) == texts[:3]
    assert read(write(inner[0] + inner[1])) == texts
    data = pretokenize(path := write(gzip.compress(tar(members, tarfile.GNU_FORMAT)), "a.tgz"), tmp_path / "out")
    assert (texts_of(data), data.origin(4)) == (texts, {"file": "a.tgz", "row": 5})
    with pu.Loader(pu.TextStream(path, tokenizer="bytes"), seq_len=8, batch_size=1, shuffle=False, lanes=1) as loader:
        assert [inputs[0].tolist() for inputs, _ in take(loader, 9)] == data.read(0, 72).reshape(9, 8).tolist()


def test_a_sample_of_web_dataset_is_one_document(write):
    members = {"./README.md": "About", "./._0.txt": b"\0\5"}
    for n in range(2):
        about = json.dumps({"url": "u", "caption": f"Caption {n}"}, indent=n or None)
        members |= {f"./{n}.jpg": PICTURE, f"./{n}.json": about, f"./{n}.txt": f"Text {n}", f"./{n}.cls": "7"}
    assert read(path := write(tar(members))) == ["Text 0", "Text 1"]
    assert read(path, "caption") == ["Caption 0", "Caption 1"]


def test_members_are_read_as_files_of_their_names(write):
    lines = "".join(json.dumps({"id": "x", "text": text}) + "\n" for text in "ab")
    members = {"1.jsonl.gz": gzip.compress(lines.encode()), "2.json": '[{"text": "c"}, "d"]', "3.json": '{"text": "e"}'}
    members |= {"4.csv": 'id,text\n1,"f,g"\n', "5.txt": "h\n\ni\r\n".encode("utf-16"), "6.txt": "é".encode("cp1252")}
    assert read(path := write(tar(members)), encoding="cp1252") == [*"abcde", "f,g", "h\n\ni", "é"]
    assert read(path, encoding="cp1252", document_per="line")[-3:] == ["h", "i", "é"]
    assert read(write(tar({f"{n}.json": json.dumps({"content": f"{n}"}) for n in range(2)}))) == ["0", "1"]


def test_a_member_without_text_is_a_bad_row(write):
    path = write(tar({"0.json": '{"id": "x1"}', "1.txt": "a", "2.jpg": PICTURE, "3.txt": b"\xe9", "4.txt": "b"}))
    assert read_skipping(path) == (["a", "b"], [1, 3, 4])
    with raises(ValueError, "a.tar, row 1", "0.json", "text_column"):
        read(path)
    with raises(ValueError, "row 1", "wiki_00", "text_format"):
        read(path := write(tar({"AA/wiki_00": "a"})))
    assert read(path, text_format="text") == ["a"]


@pytest.mark.parametrize("names", [("d/test/0.txt", "d/train/0.txt"), ("wiki.train.txt", "wiki.valid.txt")])
def test_splits_within_an_archive_are_not_merged(write, tmp_path, names):
    with raises(ValueError, "a.tar", "'train'", "Unpack it"):
        read_skipping(path := write(tar({name: name for name in names})))
    with tarfile.open(path) as archive:
        archive.extractall(tmp_path / "unpacked", filter="data")
    assert texts_of(pretokenize(tmp_path / "unpacked", tmp_path / "out", split="train")) == [
        max(names, key=lambda name: "train" in name)
    ]
    assert read(write(tar({"how_to_train_a_dog.txt": "a", "the_test_of_time.txt": "b"}))) == ["a", "b"]


def test_an_archive_is_data_whatever_its_name(write, tmp_path):
    write(tar({"0.txt": "a"}), "books-0.tar")
    write(tar({"0.txt": "b"}), "reports-0.tar")
    assert read(tmp_path) == ["a", "b"]


def test_an_archive_that_is_cut_off_or_damaged_is_always_an_error(write):
    content = tar({f"{n}.txt": "x" * 600 for n in range(3)}, tarfile.USTAR_FORMAT)
    for size in (300, 512, 700, 1536, 1600, 3072, 4608):
        with raises(ValueError, "a.tar", "cut off"):
            read_skipping(write(content[:size]))
    with raises(ValueError, "a.tar", "damaged"):
        read_skipping(write(content[:1540] + b"?" + content[1541:]))


def test_a_long_archive_is_read_once_wherever_the_cuts_fall(write):
    texts = [f"{n} " + "x" * (90_000 if n % 9 else 10) for n in range(40)]
    path = write(gzip.compress(tar({f"{n}.txt": text for n, text in enumerate(texts)}), 1))
    assert read(path, piece_bytes=300_000) == read(path, piece_bytes=2**30) == texts


def record(kind, body, content_type="text/plain"):
    head = f"WARC/1.0\r\nWARC-Type: {kind}\r\nContent-Type: {content_type}\r\nContent-Length: {len(body.encode())}"
    return f"{head}\r\n\r\n{body}\r\n\r\n".encode()


@pytest.mark.parametrize("options", [{}, {"text_format": "text"}, {"document_per": "paragraph"}])
def test_the_headers_of_a_web_archive_are_no_documents(write, options):
    texts = ["Café\n\nWARC/1.0\nis text here", "Second"]
    records = [record("warcinfo", "software: x\r\n"), *(record("conversion", text + "\n") for text in texts)]
    assert read(write(b"".join(map(gzip.compress, records)), "a.warc.wet.gz"), **options) == texts
    path = write(b"".join([*records, record("response", "HTTP/1.1 200 OK", "application/http")]), "a.warc")
    assert read_skipping(path, **options) == (texts, [4])
    with raises(ValueError, "a.wet", "record 3"):
        read_skipping(write(b"".join(records)[:-8], "a.wet"), **options)
