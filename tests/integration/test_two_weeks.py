"""Two weeks of a shop's orders from Delta to Delta, on real Prefect, Dask and S3 servers."""

import json
import os
import sys
from contextlib import ExitStack
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from deltalake import DeltaTable, write_deltalake

from micefleet.locations import Location
from micefleet.settings.job_file import to_yaml
from tests import services

pytestmark = pytest.mark.slow

ROWS, M = 3000, 3
ORDERS, FILLED, STORES = "s3://lake/orders", "s3://lake/filled", Location.parse("s3://lake/stores")
GAPPY = ("placed", "region", "amount", "weight")
JOB = {
    "input": ORDERS + "/date={date}/",
    "output": STORES.url + "/date={date}/",
    "m": M,
    "refit_days": 7,
    "wait": {"timeout_minutes": 0.01, "poll_seconds": 0.2},
    "pool": {"price": {"formula": "log(amount) ~ items"}},
    "exports": [{"to": FILLED + "/date={date}/", "format": "delta", "layout": "flags", "key": "order_id"}],
    # An hour without workers passes in a few seconds.
    "alerts": {"webhook_env": "HOOK", "no_workers_minutes": 0.02},
}


def date(day):
    return f"2027-01-{day:02}"


def orders(day, channels=("web", "shop", "app")):
    rng = np.random.default_rng(day)
    items, channel = rng.integers(1, 9, ROWS), rng.choice(channels, ROWS)
    north = rng.random(ROWS) < np.where(channel == "shop", 0.9, 0.15)
    return pd.DataFrame(
        {
            "order_id": [f"ORD-{day:02}-{row:05}" for row in range(ROWS)],
            "email": [f"buyer{number}@example.org" for number in rng.integers(0, 400, ROWS)],
            "placed": np.datetime64(date(day), "us") + rng.integers(0, 86_400, ROWS).astype("m8[s]"),
            "channel": channel,
            "region": np.where(north, "north", rng.choice(["south", "west"], ROWS)),
            "items": items,
            "amount": np.exp(1.5 + 0.3 * items + 0.25 * rng.standard_normal(ROWS)).round(2),
            "weight": (2 + 0.8 * items + 0.6 * rng.standard_normal(ROWS)).round(2),
        }
    )


class Shop:
    def __init__(self, folder, stack):
        s3 = stack.enter_context(services.s3_server(minio=os.environ.get("MICEFLEET_TEST_S3") == "minio"))
        prefect = stack.enter_context(services.prefect_server())
        lake = s3.environment | {"AWS_ALLOW_HTTP": "true"}
        home = {"PREFECT_HOME": prefect.environment["PREFECT_HOME"]}
        self.dask = stack.enter_context(services.dask_cluster(2, s3.environment | home))
        self.hook = stack.enter_context(services.webhook_receiver())
        stack.enter_context(mock.patch.dict(os.environ, services.clean_environment(lake), clear=True))
        self.environment = (
            s3.environment | prefect.environment | self.dask.environment | {"HOOK": self.hook.url}
        )
        self.job, self.truths, self.delivered, self.logs = folder / "orders.yaml", {}, {}, ""

    def deliver(self, day, truth=None, spoil=lambda table: table):
        truth = self.truths[day] = orders(day) if truth is None else truth
        table, rng = truth.copy(), np.random.default_rng(100 + day)
        for name in GAPPY:
            # Large orders lack more, so the observed values alone would mislead.
            table[name] = table[name].mask(rng.random(len(table)) < 0.04 * table["items"])
        table = self.delivered[day] = spoil(table)
        rows = pa.Table.from_pandas(table.assign(date=date(day)), preserve_index=False)
        write_deltalake(
            ORDERS, rows, mode="overwrite", partition_by="date", predicate=f"date = '{date(day)}'"
        )

    def run(self, day, *flags, code=0, meanwhile=bool, **settings):
        """The alerts that it sent, by kind."""
        self.job.write_text(to_yaml(JOB | settings))
        self.hook.received.clear()
        command = [sys.executable, "-m", "micefleet", "run", self.job, "--date", date(day), *flags]
        with services.Process(command, self.environment) as process:
            meanwhile()
            assert process.popen.wait(300) == code, process.log
            self.logs += process.log + json.dumps(self.hook.received)
        return {alert["alert"]: alert["message"] for alert in self.hook.received}

    def night(self, day, *delivery, **options):
        self.deliver(day, *delivery)
        return self.run(day, **options)

    def lose_workers(self):
        while self.dask.workers:
            self.dask.workers.pop().kill()

    def fit_of(self, day):
        """The day whose models filled a published night."""
        marker = STORES.find(f"date={date(day)}/_SUCCESS")
        return marker and int(json.loads(bytes(marker))["models"][-2:])

    def filled(self, day):
        return (
            DeltaTable(FILLED).to_pyarrow_dataset().to_table(filter=pc.field("date") == date(day)).to_pandas()
        )

    def assert_right(self, day):
        truth, given = (each[day].set_index("order_id") for each in (self.truths, self.delivered))
        tables = [table.set_index("order_id") for _, table in self.filled(day).groupby("imputation")]
        assert len(tables) == M
        for table in tables:
            assert sorted(table.index) == sorted(truth.index)
            table = table.loc[truth.index]
            for name in truth:
                seen = given[name].notna()
                assert list(table[name][seen]) == list(truth[name][seen])
                assert list(table[f"{name}_imputed"]) == list(~seen)
            for name in ("amount", "weight"):
                drawn, true = (each[name][given[name].isna()] for each in (table, truth))
                assert drawn.mean() == pytest.approx(true.mean(), rel=0.06)
                assert drawn.std() == pytest.approx(true.std(), rel=0.15)
                assert drawn.corr(true) > 0.65
            hours = (table.placed[given.placed.isna()] - pd.Timestamp(date(day))) / pd.Timedelta("1h")
            assert hours.between(0, 24).all()
            assert (hours.mean(), hours.std()) == pytest.approx((12, 6.9), abs=1.5)
            in_shops = given.region.isna() & (truth.channel == "shop")
            assert (table.region[in_shops] == "north").mean() == pytest.approx(0.9, abs=0.12)


@pytest.fixture
def shop(tmp_path):
    with ExitStack() as stack:
        yield Shop(tmp_path, stack)


def test_each_night_ends_as_a_right_partition_or_an_alert_that_names_the_cause(shop):
    assert shop.night(1) == {}
    assert shop.night(2) == {}

    alerts = shop.night(3, None, lambda table: table.assign(weight=np.nan))
    assert "'weight' is 100.0% missing" in alerts.pop("gate-warning") and not alerts

    alerts = shop.night(4, None, lambda table: pd.concat([table, table]), code=3)
    assert "every row is there 2 times" in alerts.pop("gate-failed") and not alerts

    assert shop.night(5, orders(5, ("web", "shop", "app") * 3 + ("kiosk",))) == {}

    def bring_workers_back():
        services.wait_until(lambda: shop.hook.received, "an alert")
        shop.dask.add_workers(2)

    shop.lose_workers()
    alerts = shop.night(6, meanwhile=bring_workers_back)
    assert "has had no workers" in alerts.pop("no-workers") and not alerts
    assert shop.night(7) == {}

    alerts = shop.run(8, code=1)
    assert f"{ORDERS}/date={date(8)}" in alerts.pop("input-late") and not alerts
    assert shop.night(8) == {}
    assert shop.night(9) == {}
    before, kept = shop.filled(9), orders(8).query("email != 'buyer7@example.org'")
    shop.deliver(8, kept.assign(weight=(kept.weight + 0.05).round(2)))
    alerts = shop.run(8, code=2)
    assert "overwrite" in alerts.pop("input-refused") and not alerts
    assert shop.run(8, "--overwrite") == {}
    assert shop.filled(9).weight.sum() > before.weight.sum()

    assert shop.fit_of(8) == 8
    STORES.delete([entry.key for entry in STORES.entries(f"date={date(8)}")])
    assert shop.night(10) == {}

    shop.lose_workers()
    alerts = shop.night(11, code=1, deadline_minutes=0.15)
    assert "had no workers" in alerts.pop("deadline-passed") and list(alerts) == ["no-workers"]
    shop.dask.add_workers(2)
    assert shop.night(12) == {}

    alerts = shop.night(13, orders(13).assign(amount=lambda table: (100 * table.amount).round()))
    assert "of the values of 'amount' have moved" in alerts.pop("gate-warning") and not alerts
    assert shop.night(14) == {}

    fits = {1: 1, 2: 1, 3: 1, 5: 1, 6: 1, 7: 1, 9: 8, 10: 10, 12: 10, 13: 13, 14: 14}
    assert {day: fit for day in range(1, 15) if (fit := shop.fit_of(day))} == fits
    for day in (8, *fits):
        shop.assert_right(day)
    assert shop.filled(4).empty and shop.filled(11).empty
    assert "@example.org" not in shop.logs
