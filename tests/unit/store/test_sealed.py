import numpy as np
import pytest

from micefleet.errors import DamageError
from micefleet.locations import Location
from micefleet.store.sealed import fetch, load_record, save_record, seal, unseal


@pytest.fixture(params=["disk", "memory"])
def store(request, tmp_path):
    return Location.parse(tmp_path) if request.param == "disk" else Location.in_memory()


def test_arrays_keep_their_values_types_and_order(store):
    arrays = [np.asfortranarray(np.arange(6.0).reshape(2, 3)), np.empty((0, 2), "int8"), np.array([True])]
    save_record(store, "record", {"nested": [{"arrays": arrays}], "nan": float("nan"), "big": 2**70})
    record = load_record(store, "record")
    for loaded, array in zip(record["nested"][0]["arrays"], arrays, strict=True):
        np.testing.assert_array_equal(loaded, array, strict=True)
        assert np.isfortran(loaded) == np.isfortran(array)
    assert np.isnan(record["nan"])
    assert record["big"] == 2**70


@pytest.mark.parametrize("value", [object(), np.array([None])])
def test_what_would_need_pickle_is_refused(store, value):
    with pytest.raises(TypeError):
        save_record(store, "record", [value])


def test_every_truncation_is_detected(store):
    save_record(store, "record", [np.arange(3)])
    content = store.find("record")
    for size in range(len(content)):
        store.put("record", content[:size])
        with pytest.raises(DamageError, match="record fails its checksum"):
            load_record(store, "record")


@pytest.mark.parametrize(("start", "stop"), [(2, 9), (4, 9), (7, 9)])
def test_a_range_past_the_end_is_damage(store, start, stop):
    store.put("short", b"1234")
    with pytest.raises(DamageError, match="short is truncated"):
        fetch(store, "short", start, stop)


def test_a_piece_in_the_wrong_place_is_detected(store):
    piece = np.zeros(24, np.uint8)
    seal(piece, 5)
    assert unseal(piece.data, store, "key", 5) == bytes(16)
    with pytest.raises(DamageError):
        unseal(piece.data, store, "key", 6)
