"""A store as a whole: which run it belongs to, whether it is finished, and which files are ours."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import Any

from micefleet.errors import DamageError, InputError
from micefleet.geometry import Geometry
from micefleet.locations import Location
from micefleet.planning.planner import make_plan
from micefleet.sampler.plan import Plan
from micefleet.schema import Margin, Schema
from micefleet.settings import Settings, validate
from micefleet.store import lease, migration, plans
from micefleet.store.observed import ObservedCells
from micefleet.store.sealed import damaged, load_record, save_record
from micefleet.tasks import Mapper
from micefleet.version import __version__

FORMAT = 2
MANIFEST = "manifest.json"
_IDENTITY = "state/run.json"
_PREPARED = "state/prepared"
_FOLDERS = ("completed", "masks", "audit", "carried", "state")
_OURS = re.compile(
    r"((completed|masks|audit)(/[^/]+){0,2}/)?zarr\.json"
    r"|(completed|masks|audit/\d+)/[^/]+/c(\.\d+)+"
    r"|completed/[^/]+/\d+(\.\d+)?|state/far/.+"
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
    #: The release that began the run, or the run that it continues.
    release: str = __version__

    @property
    def implied(self) -> Mapping[str, Any]:
        """The settings that came after the run began, each with the value that the run keeps."""
        return migration.IMPLIED_SETTINGS if self.release == migration.FIRST_RELEASE else {}

    @property
    def read_otherwise(self) -> list[str]:
        """The columns that this release would not read as the run's own release did."""
        old = self.release == migration.FIRST_RELEASE
        return migration.columns_read_otherwise(self.schema) if old else []

    def meaning_of(self, settings: Settings) -> Settings:
        """What a command means for this run: the command that made it could not name a later setting."""
        named = settings.defining()
        return settings.model_copy(
            update={key: each for key, each in self.implied.items() if key not in named}
        )

    def save(self, store: Location) -> None:
        fields = {
            "format": FORMAT,
            "schema": self.schema.to_json(),
            "geometry": asdict(self.geometry),
            "settings": {**self.settings.defining(), "sweeps": self.settings.sweeps},
            "source": self.source,
            "stamp": self.stamp,
            "models": self.models,
            "release": self.release,
        }
        store.put(_IDENTITY, json.dumps(fields).encode())

    @classmethod
    def find(cls, store: Location) -> RunSpec | None:
        if (saved := _find_json(store, _IDENTITY, migration.spec)) is None:
            return None
        schema, geometry = Schema.from_json(saved["schema"]), Geometry(**saved["geometry"])
        settings = validate(Settings, saved["settings"])
        return cls(
            schema, geometry, settings, saved["source"], saved["stamp"], saved.get("models"), saved["release"]
        )

    @classmethod
    def load(cls, store: Location) -> RunSpec:
        if (spec := cls.find(store)) is None:
            raise damaged(store, _IDENTITY, "is missing")
        return spec


@dataclass(frozen=True)
class Prepared:
    """What was learnt from the whole input. Written once every stripe is in."""

    margins: dict[str, Margin]
    fingerprint: str
    has_carried: bool
    #: The plan or, if the store has none, what makes one.
    planned: Plan | Callable[[], Plan]

    @property
    def stores_plan(self) -> bool:
        return isinstance(self.planned, Plan)

    @cached_property
    def plan(self) -> Plan:
        """Of new rows, the plan of the models that filled them."""
        return self.planned if isinstance(self.planned, Plan) else self.planned()

    def to_record(self) -> dict[str, Any]:
        known = {"margins": self.margins, "fingerprint": self.fingerprint, "has_carried": self.has_carried}
        return {"format": FORMAT, **plans.to_record(known | {"planned": self.plan})}

    def save(self, store: Location) -> None:
        save_record(store, _PREPARED, self.to_record())

    @classmethod
    def load(cls, store: Location, mapper: Mapper = map) -> Prepared:
        """Format 1 has no plan. When one is first needed, `mapper` reads the observed cells to make it."""
        saved = load_record(store, _PREPARED)
        if "format" in saved:
            return cls(**plans.from_record(saved))
        margins = {name: Margin(**each) for name, each in saved["margins"].items()}
        planned = partial(plan_from_cells, store, margins, mapper)
        return cls(margins, saved["fingerprint"], saved["has_carried"], planned)


def plan_from_cells(
    store: Location, margins: Mapping[str, Margin], mapper: Mapper, fit: Plan | None = None
) -> Plan:
    """Given the plan of the `fit`, one for new rows: it has what that found, and a model of every column."""
    spec = RunSpec.load(store)
    rows = ObservedCells(store, spec.schema, spec.geometry).rows(mapper)
    pins = dict.fromkeys((*spec.settings.pin, *(fit.found if fit else ())))
    settings = spec.settings.model_copy(update={"pin": tuple(pins)})
    plan = make_plan(spec.schema, margins, settings, rows, every_column=bool(fit), moves=bool(fit), fit=fit)
    # The fit's checkpoints can be read only into the blocks that wrote them.
    return replace(plan, blocks=fit.blocks, dealing=fit.dealing) if fit else plan


def _find_json(store: Location, key: str, migrate: Callable[[Any], Any]) -> Any:
    if (content := store.find(key)) is None:
        return None
    try:
        saved = json.loads(content)
        if saved["format"] <= FORMAT:
            return migrate(saved) if saved["format"] == 1 else saved
    except ValueError, KeyError, TypeError:
        raise damaged(store, key, "is not readable") from None
    raise InputError(
        f"{store} has format {saved['format']}, but this release reads up to {FORMAT}; upgrade micefleet."
    )


def find_manifest(store: Location) -> dict[str, Any] | None:
    return _find_json(store, MANIFEST, migration.manifest)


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


def is_prepared(store: Location) -> bool:
    try:
        load_record(store, _PREPARED)
    except DamageError:
        return False
    return True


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
