"""A store as a whole: which run it belongs to, whether it is finished, and which files are ours."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from micefleet.errors import InputError
from micefleet.geometry import Geometry
from micefleet.locations import Location
from micefleet.sampler.plan import Plan
from micefleet.schema import Margin, Schema
from micefleet.settings import Settings, validate
from micefleet.store import lease, plans
from micefleet.store.sealed import damaged, load_record, save_record

FORMAT = 2
MANIFEST = "manifest.json"
_IDENTITY = "state/run.json"
_PREPARED = "state/prepared"
_FOLDERS = ("completed", "masks", "audit", "carried", "state")
_OURS = re.compile(
    r"((completed|masks|audit)(/[^/]+){0,2}/)?zarr\.json"
    r"|(completed|masks|audit/\d+)/[^/]+/c(\.\d+)+"
    r"|carried/\d+\.parquet"
    r"|state/(run\.json|prepared|(observed|chains|written|models)/[\w/.-]+)"
    r"|manifest\.json"
)


@dataclass(frozen=True)
class RunSpec:
    """What a store is a run of. Written first."""

    schema: Schema
    geometry: Geometry
    #: Those that shape the result, and the sweeps asked for.
    settings: Settings
    source: str
    #: A cheap digest of the input's files, if it has any.
    stamp: str | None
    #: If the rows are filled from another run's models, a digest of those.
    models: str | None = None

    def save(self, store: Location) -> None:
        fields = {
            "format": FORMAT,
            "schema": self.schema.to_json(),
            "geometry": asdict(self.geometry),
            "settings": {**self.settings.defining(), "sweeps": self.settings.sweeps},
            "source": self.source,
            "stamp": self.stamp,
            "models": self.models,
        }
        store.put(_IDENTITY, json.dumps(fields).encode())

    @classmethod
    def find(cls, store: Location) -> "RunSpec | None":
        if (saved := _find_json(store, _IDENTITY)) is None:
            return None
        schema, geometry = Schema.from_json(saved["schema"]), Geometry(**saved["geometry"])
        settings = validate(Settings, saved["settings"])
        return cls(schema, geometry, settings, saved["source"], saved["stamp"], saved.get("models"))

    @classmethod
    def load(cls, store: Location) -> "RunSpec":
        if (spec := cls.find(store)) is None:
            raise damaged(store, _IDENTITY, "is missing")
        return spec


@dataclass(frozen=True)
class Prepared:
    """What was learnt from the whole input. Written once every stripe is in."""

    margins: dict[str, Margin]
    fingerprint: str
    has_carried: bool
    #: Of new rows, the plan of the models that filled them.
    plan: Plan

    def save(self, store: Location) -> None:
        save_record(store, _PREPARED, plans.to_record(vars(self)))

    @classmethod
    def load(cls, store: Location) -> "Prepared":
        return cls(**plans.from_record(load_record(store, _PREPARED)))


def _find_json(store: Location, key: str) -> Any:
    if (content := store.find(key)) is None:
        return None
    try:
        saved = json.loads(content)
        newer = saved["format"] > FORMAT
    except (ValueError, KeyError, TypeError):
        raise damaged(store, key, "is not readable") from None
    if newer:
        raise InputError(
            f"{store} has format {saved['format']}, but this release reads up to {FORMAT}; upgrade micefleet."
        )
    return saved


def find_manifest(store: Location) -> dict[str, Any] | None:
    return _find_json(store, MANIFEST)


def save_manifest(store: Location, fields: Mapping[str, Any]) -> None:
    store.put(MANIFEST, json.dumps({"format": FORMAT, **fields}, indent=1, allow_nan=False).encode())


def is_claimed(store: Location) -> bool:
    """Whether micefleet has begun a run here. Raises InputError if other files are in the way of one."""
    if store.find(_IDENTITY) is not None:
        return True
    for key in (entry.key for entry in store.entries()):
        if (key in (MANIFEST, "zarr.json") or key.partition("/")[0] in _FOLDERS) and not key.startswith(
            lease.FOLDER
        ):
            raise InputError(f"{store} holds {key}, which micefleet did not write; choose another output.")
    return False


def erase(store: Location) -> None:
    """Delete micefleet's own files. The store stays claimed, and counts as unfinished, until the last."""
    keys = [entry.key for entry in store.entries() if _OURS.fullmatch(entry.key)]
    store.delete([MANIFEST])
    store.delete([_PREPARED])
    tidy(store)
    store.delete([key for key in keys if key not in (MANIFEST, _PREPARED, _IDENTITY)])
    store.delete([_IDENTITY])


def tidy(store: Location) -> None:
    store.drop_partial_writes([*_FOLDERS[:-1], "state/observed", "state/chains", "state/written"])
