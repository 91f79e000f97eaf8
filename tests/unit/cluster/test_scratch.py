import numpy as np
import psutil
import pytest

from micefleet.cluster.scratch import Scratch
from micefleet.errors import StoreError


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
