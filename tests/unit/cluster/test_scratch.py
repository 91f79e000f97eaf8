import mmap
import os
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from micefleet.cluster.scratch import Scratch
from micefleet.cluster.thread_workers import ThreadWorkers
from micefleet.errors import InputError, StoreError


def test_resting_arrays_leave_memory_and_keep_their_values(tmp_path):
    def resident():
        return sum(each.rss for each in psutil.Process().memory_maps() if str(tmp_path) in each.path)

    scratch = Scratch(str(tmp_path), 0)
    arrays = [scratch.zeros((1000, 3000), np.float64) for _ in range(4)]
    for number, array in enumerate(arrays):
        array += number
    assert resident() > 0
    scratch.rest()
    assert resident() == 0
    assert [array.mean() for array in arrays] == [0, 1, 2, 3]
    assert not list(tmp_path.iterdir())


def test_an_unusable_folder_is_named(tmp_path):
    with pytest.raises(StoreError, match=r"Cannot keep blocks in .*absent"):
        Scratch(str(tmp_path / "absent"), 0).zeros(1, np.uint8)


def test_the_cap_counts_every_array_of_the_process_until_it_is_freed(tmp_path, monkeypatch):
    monkeypatch.setenv("MICEFLEET_SCRATCH_BYTES", "3000000")
    assert ThreadWorkers().capacity().scratch_bytes == 3_000_000
    arrays = [Scratch(str(tmp_path), 0).zeros(1_000_000, np.uint8) for _ in range(2)]
    last = Scratch(str(tmp_path), 0)
    last.zeros(1_000_000, np.uint8)[:] = 1
    assert 1_000_000 <= 512 * os.fstat(last._file.fileno()).st_blocks <= 2 << 20
    with pytest.raises(
        StoreError, match="more than the 3,000,000 bytes of MICEFLEET_SCRATCH_BYTES; add disk"
    ):
        last.zeros(1_000_000, np.uint8)
    arrays.pop()
    assert not last.zeros(1_000_000, np.uint8).any()


def test_a_cap_that_is_no_number_is_refused(monkeypatch):
    monkeypatch.setenv("MICEFLEET_SCRATCH_BYTES", "20Gi")
    with pytest.raises(InputError, match="MICEFLEET_SCRATCH_BYTES is '20Gi'; give a whole number"):
        ThreadWorkers().capacity()


def test_arrays_work_where_there_is_no_madvise(tmp_path, monkeypatch):
    class Plain(mmap.mmap):
        madvise = property()

    monkeypatch.setattr("micefleet.cluster.scratch.mmap", SimpleNamespace(mmap=Plain))
    scratch = Scratch(str(tmp_path), 0)
    array = scratch.zeros(10, np.float64)
    array += 2
    scratch.rest()
    assert array.sum() == 20
