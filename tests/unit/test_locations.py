import errno
import multiprocessing
import os
import pickle
from pathlib import Path

import pytest

import micefleet
from micefleet import StoreError
from micefleet.demo import clinic_table
from micefleet.locations import Location


@pytest.fixture(params=["disk", "memory"])
def folder(request, tmp_path):
    return Location.parse(tmp_path / "a #1 é%20") if request.param == "disk" else Location.in_memory()


def test_objects_are_written_read_listed_and_deleted(folder):
    folder.put("a/b", b"old")
    folder.put("a/b", memoryview(b"12345"))
    assert (folder.create("a/c", b"first"), folder.create("a/c", b"second")) == (True, False)
    assert [(entry.key, entry.size) for entry in folder.entries()] == [("a/b", 5), ("a/c", 5)]
    assert (folder.get("a/b", 1, 3), folder.get("a/b", 3, 9), folder.find("a")) == (b"23", b"45", None)
    with pytest.raises(EOFError):
        folder.get("a/b", 5, 9)
    folder.delete(["a/absent", "a/b"])
    assert (folder.find("a/b"), folder.find("a/c")) == (None, b"first")


def test_a_write_that_fails_leaves_the_old_file_and_no_draft(tmp_path):
    folder = Location.parse(tmp_path)
    folder.put("a", b"old")
    with pytest.raises(TypeError):
        folder.put("a", None)
    with pytest.raises(StoreError, match="a/b"):
        folder.put("a/b", b"below a file")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"a": b"old"}


def test_a_folder_in_memory_pickles_as_a_copy_that_refuses_writes():
    original = Location.in_memory()
    original.put("a/b", b"content")
    whole, part = pickle.loads(pickle.dumps((original, original / "a")))
    assert whole.find("a/b") == part.find("b") == b"content"
    for change in (lambda: whole.put("c", b""), lambda: part.create("c", b""), lambda: part.delete(["b"])):
        with pytest.raises(StoreError, match="copy of a store in memory"):
            change()
    original.put("c", b"still writable")


@pytest.mark.parametrize("on_disk", [True, False])
def test_a_forked_process_reads_and_writes_runs(tmp_path, on_disk):
    def answers(run):
        return run.complete(1).bmi.sum(), run.audit().checksum.tolist(), run.verify().problems

    def impute(name):
        return micefleet.impute(clinic_table(200), tmp_path / name if on_disk else None, m=2, sweeps=2)

    run, context = impute("parent"), multiprocessing.get_context("fork")
    expected, results = answers(run), context.Queue()
    child = context.Process(target=lambda: results.put([answers(run), answers(impute("child"))]), daemon=True)
    child.start()
    try:
        assert results.get(timeout=120) == [expected, expected]
    finally:
        child.kill()


def test_a_store_is_written_where_there_are_no_hard_links(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EOPNOTSUPP, "Operation not supported")

    monkeypatch.setattr(os, "link", refuse)
    assert not micefleet.impute(clinic_table(200), tmp_path, m=1, sweeps=1).verify().problems


def test_a_created_file_is_whole_when_it_first_appears(tmp_path, monkeypatch):
    seen, link = [], os.link

    def watched(draft, path):
        seen.append(Path(path).exists())
        link(draft, path)
        seen.append(Path(path).read_bytes())

    monkeypatch.setattr(os, "link", watched)
    assert Location.parse(tmp_path).create("a", b"whole")
    assert seen == [False, b"whole"]
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def test_a_disk_without_hard_links_lets_one_writer_create_a_file(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "no hard links")

    monkeypatch.setattr(os, "link", refuse)
    folder = Location.parse(tmp_path)
    assert (folder.create("a", b"first"), folder.create("a", b"second")) == (True, False)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"a": b"first"}
