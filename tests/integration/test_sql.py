"""Input from a real PostgreSQL."""

import datetime
import os
import traceback
from decimal import Decimal
from unittest import mock

import pytest
from adbc_driver_postgresql import dbapi

import micefleet
from micefleet import InputError, tables
from micefleet.errors import StoreError
from micefleet.settings import Settings, validate
from micefleet.settings.read_options import Reading
from tests.services import POSTGRES_PASSWORD, free_port, postgres_server

TABLE = """
create table "Vis""its" as select
    n as visit_id, md5(n::text)::uuid as token, date '2027-01-01' + n % 2 as day,
    timestamptz '2027-01-01 00:00+00' + n * interval '1 hour' as at,
    case when n % 5 > 0 then (10 + 5 * sin(n))::numeric(6, 2) end as price, 1.0 / (n + 2) as share,
    case when n % 7 > 0 then (array['a', 'it''s \\'])[1 + n % 3 / 2] end as label, cos(n) as x,
    case n when 1 then 'NaN'::numeric else n end as whole, '{"k": 1}'::jsonb as extra,
    1.5::money as fee, interval '90 s' as wait, '10.0.0.1'::inet as host, array[n] as list
from generate_series(0, 199) n
"""


@pytest.fixture(scope="module")
def url():
    with postgres_server() as server, mock.patch.dict(os.environ, PGPASSWORD=POSTGRES_PASSWORD):
        with dbapi.connect(server.url, autocommit=True) as connection, connection.cursor() as cursor:
            cursor.execute(TABLE)
        yield f"postgresql://postgres@127.0.0.1:{server.port}/postgres"


def rows_of(url, **read):
    source = tables.open_source(url, validate(Settings, {"read": read}), map)
    return source.part(0, source.rows).read(source.layout, {}).to_pylist()


@pytest.mark.slow
def test_types_are_kept(url):
    assert rows_of(url, table='public.Vis"its')[1] == {
        "visit_id": 1,
        "token": "c4ca4238-a0b9-2382-0dcc-509a6f75849b",
        "day": datetime.date(2027, 1, 2),
        "at": datetime.datetime(2027, 1, 1, 1, tzinfo=datetime.UTC),
        "price": Decimal("14.21"),
        "share": 1 / 3,
        "label": "a",
        "x": pytest.approx(0.5403023),
        "whole": None,
        "fee": Decimal("1.50"),
        "wait": 90,
        "host": "10.0.0.1/32",
        "list": [1],
        "extra": '{"k": 1}',
    }


@pytest.mark.slow
def test_rows_are_chosen_and_values_stay_values(url):
    def chosen(**where):
        return [row["visit_id"] for row in rows_of(url, query='select * from "Vis""its" -- all', where=where)]

    assert chosen(at="2027-01-02", day="2027-01-01") == list(range(24, 48, 2))
    assert chosen(label="it's \\") == [n for n in range(200) if n % 3 == 2 and n % 7]
    with pytest.raises(InputError, match="has no rows"):
        chosen(label="' or ''='")
    with pytest.raises(InputError, match="read-only"):
        rows_of(url, query='select * from "Vis""its" for update')
    with pytest.raises(InputError, match=r"absent.*read\.table"):
        tables.check_input(url, Reading(table="absent"), reach=True)
    with pytest.raises(StoreError, match="division by zero"):
        rows_of(url, query="select 1 / (900000 - n) from generate_series(1, 900000) n")


@pytest.mark.slow
def test_a_run_fills_a_table_and_keeps_no_password(url, tmp_path):
    for _ in range(2):
        run = micefleet.impute(url, out=tmp_path, m=1, sweeps=2, discover=[], read={"table": 'Vis"its'})
    assert {price.as_tuple().exponent for price in run.complete(0).price} == {-2}
    assert run.manifest["input"]["source"] == url
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(POSTGRES_PASSWORD.encode() in path.read_bytes() for path in files)


@pytest.mark.slow
def test_a_wrong_password_is_not_repeated(url, monkeypatch):
    monkeypatch.setenv("PGPASSWORD", "wrong-" + "secret")
    with pytest.raises(InputError, match="authentication failed") as raised:
        rows_of(url, table="any")
    assert "wrong-secret" not in "".join(traceback.format_exception(raised.value))


def test_a_server_that_is_down_is_worth_another_try():
    with pytest.raises(StoreError, match="refused"):
        rows_of(f"postgresql://me@127.0.0.1:{free_port()}/db", table="visits")


@pytest.mark.parametrize(
    "address",
    [
        "postgresql://me:hunter2@127.0.0.1/db",
        "postgres://me:a/b@hunter2@127.0.0.1/db",
        "postgresql://127.0.0.1/db?user=me&pass%77ord=hunter2",
        "host=127.0.0.1 password = hunter2",
        "mysql://me:hunter2@127.0.0.1/db",
        "iceberg://me:hunter2@127.0.0.1/db.visits",
    ],
)
def test_a_password_in_an_address_is_refused_unseen(address, tmp_path):
    with pytest.raises(InputError) as raised:
        micefleet.impute(address, out=tmp_path / "run", read={"table": "visits"})
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))
    assert not list(tmp_path.iterdir())
