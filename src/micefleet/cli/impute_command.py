"""The commands that fit models: impute, evaluate and demo."""

from argparse import Namespace
from pathlib import Path

import micefleet
from micefleet import pipeline
from micefleet.cli import display
from micefleet.cli.flags import settings_from
from micefleet.cluster import connect
from micefleet.errors import InputError
from micefleet.locations import Location


def impute(options: Namespace) -> None:
    settings, out = settings_from(options), Location.parse(options.out)
    origin = Location.parse(options.origin) if options.origin else None
    with display.progress() as progress, connect(settings.cluster) as workers:
        pipeline.impute(
            options.input,
            out,
            settings,
            workers,
            overwrite=options.overwrite,
            continue_from=origin,
            progress=progress,
        )
    display.show(micefleet.open(options.out).summary())


def evaluate(options: Namespace) -> None:
    settings = settings_from(options).model_dump(exclude_defaults=True)
    scores = micefleet.evaluate(options.input, options.share, whole_groups=options.whole_groups, **settings)
    display.show_frame(scores, options.json)


def demo(options: Namespace) -> None:
    from micefleet.demo import FORMULA, TRUTH, clinic_table

    table = clinic_table()
    if options.write:
        path = Path(options.write)
        if path.suffix not in (".parquet", ".csv") or path.exists():
            raise InputError(f"Cannot save the table as {path}; name a new .parquet or .csv file.")
        path.parent.mkdir(parents=True, exist_ok=True)
        (table.to_parquet if path.suffix == ".parquet" else table.to_csv)(path, index=False)
        display.show(f"Saved {len(table):,} synthetic visits as {path}.")
        return
    run = micefleet.impute(table, m=10)
    pooled = run.pool(FORMULA)[["estimate", "std_error", "ci_low", "ci_high", "fmi"]]
    pooled.insert(0, "truth", pooled.index.map(TRUTH))
    display.show(
        f"{run.summary()}\n\nPooled estimates of {FORMULA}, beside the values that made the table:\n"
    )
    display.show_frame(pooled)
