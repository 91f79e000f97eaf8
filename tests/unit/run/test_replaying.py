import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr

import micefleet
from micefleet.demo import clinic_table
from micefleet.numerics.blas import numeric_environment
from micefleet.pipeline import replay
from micefleet.store.sealed import load_record, save_record

TABLE = clinic_table(600, seed=3)
SETTINGS = {"m": 2, "sweeps": 3, "block_rows": 200}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    out = tmp_path_factory.mktemp("replay") / "run"
    micefleet.impute(TABLE, out, **SETTINGS)
    return out


@pytest.fixture
def store(original, tmp_path):
    return Path(shutil.copytree(original, tmp_path / "run"))


@pytest.fixture
def elsewhere(monkeypatch):
    monkeypatch.setattr(replay, "numeric_environment", lambda: numeric_environment() | {"numpy": "99.0"})


def files(store):
    return {path: path.read_bytes() for path in sorted(store.rglob("*")) if path.is_file()}


def problems(store, **options):
    return "\n".join(micefleet.open(store).verify(**options).problems)


def alter(store, path, index, change):
    array = zarr.open_array(store / path, mode="r+")
    array[index] = change(array[index])


def test_an_untouched_run_verifies_and_nothing_is_written(store):
    before = files(store)
    result = micefleet.open(store).verify()
    assert (result.ok, result.problems) == (True, [])
    assert result.note.startswith("Replayed 2 of 2 chains")
    assert micefleet.open(store).verify(chain=1).note.startswith("Replayed 1 of 2")
    assert files(store) == before


def test_rules_in_memory_and_continued_runs_verify(original, tmp_path):
    table = TABLE.assign(packs=(TABLE.age // 30).where(TABLE.smoker == "yes"), load=TABLE.bmi * TABLE.sbp)
    columns = {
        "packs": {"only_where": "smoker == 'yes'"},
        "load": {"derive": "bmi * sbp"},
        "bmi": {"bounds": [20, 35]},
    }
    assert micefleet.impute(table, columns=columns, **SETTINGS).verify().problems == []
    longer = micefleet.impute(
        TABLE, tmp_path / "longer", continue_from=original, **SETTINGS | {"sweeps": 5, "m": 3}
    )
    assert longer.verify().problems == []


@pytest.mark.parametrize("gap", [True, False])
def test_a_cell_rewritten_through_zarr_is_located(store, gap):
    row = int(np.flatnonzero(TABLE.bmi.isna() == gap)[7])
    alter(store, "completed/bmi", (1, row), lambda value: np.nextafter(value, 0))
    assert problems(store) == f"Chain 1, column 'bmi', row {row}: completed/bmi/c.1.0 was altered."
    assert problems(store, chain=0) == ""


@pytest.mark.parametrize(
    ("path", "change"),
    [
        ("masks/pain", np.logical_not),
        ("completed/age", lambda age: age + 1),
        ("completed/patient", lambda _: "someone"),
    ],
)
def test_shared_arrays_are_checked(store, path, change):
    alter(store, path, 41, change)
    assert f"Column {path.split('/')[1]!r}, row 41" in problems(store)


@pytest.mark.parametrize("replayed", [True, False])
def test_an_altered_parameter_is_located(store, request, replayed):
    if not replayed:
        request.getfixturevalue("elsewhere")
    updates = micefleet.open(store).audit(chain=1, start=True)
    update = updates.index[(updates.sweep == 2) & (updates.column == "sbp")][0]
    place = updates.drawn[:update].map(len).sum() + list(updates.drawn[update]).index("age")
    alter(store, "audit/1/drawn", place, lambda value: value * (1 + 1e-12))
    witness = "replay" if replayed else "checkpoint"
    assert (
        problems(store)
        == f"Chain 1, sweep 2, column 'sbp', parameter 'age': audit/1/drawn differs from the {witness}."
    )


def test_a_forgery_that_agrees_with_its_checkpoint_is_caught_by_the_replay(store):
    stored = micefleet.open(store)._stored
    key = "state/chains/0/00003/chain"
    record = load_record(stored.store, key)
    record["log"]["checksum"][5] ^= np.uint64(1)
    save_record(stored.store, key, record)
    alter(store, "audit/0/checksum", 5, lambda value: value ^ np.uint64(1))
    assert problems(store) == "Chain 0, sweep 1, column 'bmi': audit/0/checksum differs from the replay."


def test_values_forged_before_they_were_saved_are_caught_by_the_replay(tmp_path, monkeypatch):
    from micefleet.store.checkpoints import Checkpoint

    write = Checkpoint.write_cells

    def forge(self, blocks):
        blocks[0].imputed["sbp"][0] += self.sweep == 3
        return write(self, blocks)

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "write_cells", forge)
        run = micefleet.impute(TABLE, tmp_path / "run", m=1, sweeps=3)
    assert run.verify().problems == [
        "Chain 0, sweep 3, column 'sbp': the saved values differ from the replay."
    ]


@pytest.mark.parametrize("harm", ["delete", "truncate", "flip"])
@pytest.mark.parametrize(
    "pattern",
    [
        "completed/sbp/c.1.0",
        "completed/pain/zarr.json",
        "masks/bmi/c.0",
        "audit/0/fitted/c.0",
        "audit/1/column/c.0",
        "audit/1/mean/zarr.json",
        "carried/*",
        "state/observed/*.rows",
        "state/chains/1/*/chain",
        "state/chains/0/*/cells-*",
    ],
)
def test_a_damaged_file_is_named(store, pattern, harm):
    path = min(store.glob(pattern))
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    if harm == "delete":
        path.unlink()
    else:
        path.write_bytes(content if harm == "flip" else content[: len(content) // 2])
    assert str(path.relative_to(store)) in problems(store)


def test_swapped_labels_and_settings_are_caught(store):
    zarr.open_array(store / "completed/smoker", mode="r+").attrs["levels"] = ["yes", "no"]
    manifest = json.loads((store / "manifest.json").read_text())
    (store / "manifest.json").write_text(json.dumps(manifest | {"seed": 1}))
    assert "completed/smoker/zarr.json was altered" in problems(store)
    assert "settings in manifest.json" in problems(store)


def test_another_environment_is_noted_and_not_taken_for_tampering(store, elsewhere):
    result = micefleet.open(store).verify()
    assert result.ok and "Replayed 0 of 2" in result.note and "is now 99.0" in result.note
    alter(store, "completed/sbp", (0, 3), lambda value: value + 1)
    assert "Chain 0, column 'sbp', row 3" in problems(store)


def test_an_update_is_reconstructed_as_it_stood(original):
    run = micefleet.open(original)
    update = run.reconstruct(1, 2, "bmi")
    assert list(update) == ["role", "clinic", "age", "smoker", "pain", "sbp", "bmi"]
    assert (update.role == "drawn").tolist() == TABLE.bmi.isna().tolist()
    # By bmi's turn in sweep 2, smoker has been drawn again, but pain and sbp have not.
    first, second = (
        micefleet.impute(TABLE, **SETTINGS | {"sweeps": sweeps}).complete(1) for sweeps in (1, 2)
    )
    expected = first.assign(smoker=second.smoker, bmi=second.bmi)[update.columns[1:]]
    pd.testing.assert_frame_equal(
        update.drop(columns="role"), expected, check_names=False, check_index_type=False
    )

    fitted = update[update.role == "fitted"]
    x = pd.get_dummies(fitted.drop(columns=["role", "bmi"]), drop_first=True).assign(one=1).astype(float)
    slopes = dict(zip(x, np.linalg.lstsq(x, fitted.bmi)[0], strict=True))
    logged = run.audit(1, 2, "bmi").fitted[0]
    assert (logged["sbp"], logged["pain[T.mild]"]) == pytest.approx(
        (slopes["sbp"], slopes["pain_mild"]), rel=1e-3
    )
    pd.testing.assert_frame_equal(
        run.reconstruct(1, 2, "bmi", range(100, 110)), update.loc[100:109], check_index_type=False
    )


def test_the_start_and_gated_updates_hold_only_their_own_rows():
    table = TABLE.assign(role=(TABLE.age // 30).where((TABLE.smoker == "yes") & (TABLE.index % 4 > 0)))
    run = micefleet.impute(table, m=1, sweeps=2, columns={"role": {"only_where": "smoker == 'yes'"}})
    update = run.reconstruct(0, 2, "role")
    assert update.index.tolist() == np.flatnonzero(run.complete(0).smoker == "yes").tolist()
    assert (update.role_ == "drawn").sum() == run.audit(0, 2, "role").cells[0]
    assert list(run.reconstruct(0, 0, "smoker")) == ["role", "clinic", "age", "smoker"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((2, 1, "bmi"), "no imputation 2"),
        ((0, 4, "bmi"), "no sweep 4"),
        ((0, 1, "age"), "no updates"),
        ((0, 1, "bmii"), "'bmi'"),
        ((0, 1, "bmi", 5), "range"),
    ],
)
def test_an_update_that_never_was_is_refused(original, arguments, message):
    with pytest.raises(micefleet.InputError, match=message):
        micefleet.open(original).reconstruct(*arguments)


def test_reconstruction_refuses_to_contradict_the_log(store):
    alter(store, "audit/0/checksum", 2, lambda value: value ^ np.uint64(1))
    with pytest.raises(micefleet.StoreError, match="run verify"):
        micefleet.open(store).reconstruct(0, 1, "bmi")
