import json
import shutil
from pathlib import Path

import pytest

from micefleet.errors import DamageError
from micefleet.locations import Location
from micefleet.store import zarr_format
from micefleet.store.arrays import TEXT, Array, read_vector
from micefleet.store.audit import read_audit


@pytest.fixture
def released(tmp_path):
    """A store of format 1, whose metadata zarr-python did not write."""
    shutil.unpack_archive(Path(__file__).parents[2] / "stores/format-1.zip", tmp_path)
    return Location.parse(tmp_path / "run")


def test_the_metadata_of_format_1_means_what_zarr_writes_for_the_same_arrays(released):
    groups, arrays = {}, []
    for path, node in json.loads(released.find("zarr.json"))["consolidated_metadata"]["metadata"].items():
        if node["node_type"] == "group":
            groups[path] = node["attributes"]
            continue
        shape = dict(zip(node["dimension_names"], node["shape"], strict=True))
        chunk = node["chunk_grid"]["configuration"]["chunk_shape"][-1]
        arrays.append(
            Array(path, node["data_type"].replace("string", TEXT), shape, chunk, node["attributes"])
        )
    documents = zarr_format.documents(groups, arrays)
    assert set(documents) == {entry.key for entry in released.entries() if entry.key.endswith("zarr.json")}
    assert [
        key for key, own in documents.items() if not zarr_format.same_meaning(released.find(key), own)
    ] == []
    for key in ("zarr.json", "completed/zarr.json", "completed/sbp/zarr.json"):
        altered = released.find(key).replace(b'"fill_value": "NaN"', b'"fill_value": 0')
        assert not zarr_format.same_meaning(altered, documents[key])


def test_the_audit_log_of_format_1_is_read(released):
    log = read_audit(released, 1)
    assert {model["column"] for model in log["models"]} == {"bmi", "pain", "sbp", "smoker"}
    assert len(log["events"]) == len(log["sweep"]) > 0


@pytest.mark.parametrize("document", [b"", b"[]", b"{}", b'{"zarr_format": 3, "node_type": "group"}'])
def test_unreadable_metadata_is_damage(released, document):
    released.put("audit/0/mean/zarr.json", document)
    with pytest.raises(DamageError, match=r"audit/0/mean/zarr\.json"):
        read_vector(released, "audit/0/mean")
