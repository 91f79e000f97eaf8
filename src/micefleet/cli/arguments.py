"""Every command and flag."""

import argparse
import datetime
from typing import Any, NoReturn

from micefleet.errors import InputError
from micefleet.version import __version__

_INPUT = "the table: a file, folder or glob, as a path or URL"
_FAMILIES = ("gaussian", "binomial", "poisson", "ordinal", "multinomial", "cox")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}; see `{self.prog} --help`.")


def _date(text: str) -> datetime.date:
    try:
        return datetime.date.fromisoformat(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a date such as 2027-01-31") from None


def _pair(text: str) -> tuple[str, str]:
    name, sign, value = text.partition("=")
    if not (name and sign):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    return name.strip(), value.strip()


def _sweeps(text: str) -> int | str:
    if text != "auto" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a whole number nor auto")
    return text if text == "auto" else int(text)


def _port(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 65536):
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 1 to 65535")
    return int(text)


def _add_settings(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("settings (flags override --config)").add_argument
    add("--config", metavar="JOB.yaml", help="take settings from a job file")
    add("-m", type=int, metavar="N", help="completed tables to make (default: 5)")
    add(
        "--sweeps", type=_sweeps, metavar="N", help="sweeps of each chain (default: auto, until chains agree)"
    )
    add("--seed", type=int, metavar="N", help="the root of all random draws (default: 0)")
    repeated: dict[str, Any] = {"type": _pair, "action": "append", "default": []}
    add("--method", metavar="KIND=METHOD", help="the method for a kind, as in continuous=norm", **repeated)
    add("--set", metavar="KEY=VALUE", help="any setting, as in columns.bmi.bounds=[10,80]", **repeated)


def _add_cluster(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("cluster (by default, this machine's cores)").add_argument
    add("--workers", type=int, metavar="N", help="start this many Dask worker processes here")
    add("--memory-limit", metavar="SIZE", help="memory for each of them, such as 2GB")
    add("--scheduler", metavar="ADDRESS", help="use a Dask cluster (default: $DASK_SCHEDULER_ADDRESS)")


def _add_analysis(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--where", metavar="CONDITION", help='the rows to analyse, such as "age >= 18"')
    add("--groups", metavar="COLUMN", help="make errors cluster-robust by this (default: the run's groups)")
    add("--no-groups", dest="groups", action="store_const", const=(), help="treat the rows as independent")
    add("--no-survey", dest="survey", action="store_false", help="ignore the run's survey design")
    add("--json", action="store_true", help="print JSON")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="micefleet",
        description="Multiple imputation by chained equations, from one file to a Dask cluster.",
        epilog="Exit codes: 0 done, 2 bad input or settings, 3 a quality check failed, 1 anything else.",
    )
    parser.add_argument("--version", action="version", version=f"micefleet {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, module: str, summary: str, *groups: Any) -> Any:
        description = f"{summary[0].upper()}{summary[1:]}."
        added = commands.add_parser(name, help=summary, description=description, allow_abbrev=False)
        added.set_defaults(module=module)
        if module == "runs":
            added.add_argument("run", metavar="RUN", help="a finished store, as a path or URL")
        for add_group in groups:
            add_group(added)
        return added.add_argument

    add = command(
        "impute", "impute_command", "fill a table's gaps m times, into a store", _add_settings, _add_cluster
    )
    add("input", metavar="INPUT", help=_INPUT)
    add("out", metavar="OUT", help="the store to write, or to resume")
    add("--from", dest="origin", metavar="RUN", help="continue a finished run's chains up to --sweeps")
    add("--overwrite", action="store_true", help="delete any run at OUT and start again")

    add = command(
        "inspect", "inspect_command", "show a table's gaps and the plan for them", _add_settings, _add_cluster
    )
    add("input", metavar="INPUT", help=_INPUT)
    add("--write", metavar="JOB.yaml", help="write a starter job file")
    add("--json", action="store_true", help="print JSON")

    add = command(
        "evaluate",
        "impute_command",
        "hide known cells and score their imputation",
        _add_settings,
        _add_cluster,
    )
    add("input", metavar="INPUT", help=_INPUT)
    add("--share", type=float, default=0.1, help="the share of known cells to hide (default: 0.1)")
    add("--whole-groups", action="store_true", help="hide each column in that share of the groups")
    add("--json", action="store_true", help="print JSON")

    add = command(
        "pool", "runs", "fit a model on every completed table and pool it", _add_analysis, _add_cluster
    )
    add("formula", metavar="FORMULA", help='such as "sbp ~ age + pain"')
    add("--family", choices=_FAMILIES, default="gaussian", help="the kind of outcome (default: gaussian)")
    add("--robust", action="store_true", help="use sandwich standard errors")
    add("--exponentiate", action="store_true", help="give odds, rate or hazard ratios")

    add = command("means", "runs", "pool means, shares, spreads and quantiles", _add_analysis, _add_cluster)
    add(
        "columns",
        metavar="COLUMN",
        nargs="*",
        help='columns, or conditions such as "bmi >= 30" (default: all)',
    )
    add("--by", action="append", default=[], metavar="COLUMN", help="give them for each level of this")
    add("--quantiles", type=float, nargs="+", default=[], metavar="SHARE", help="such as 0.25 0.5 0.75")

    add = command("export", "runs", "write the completed tables as files, or to a table", _add_cluster)
    add("destination", metavar="DEST", help="the folder or table to write")
    add(
        "--format",
        choices=("parquet", "csv", "delta", "iceberg"),
        default="parquet",
        help="(default: parquet)",
    )
    add("--layout", choices=("tables", "flags", "cells", "mice"), default="tables", help="(default: tables)")
    add("--partition", action="append", default=[], metavar="NAME=VALUE", help="the partition to write")
    add("--key", action="append", metavar="NAME", help="a column that identifies rows, for flags and cells")
    add("--overwrite", action="store_true", help="replace an earlier export")

    add = command("report", "runs", "write the diagnostics as one HTML file", _add_cluster)
    add("destination", metavar="FILE", nargs="?", default="report.html", help="(default: report.html)")
    add("--figures", metavar="FOLDER", help="also save each chart there, as SVG")

    add = command("audit", "runs", "list the updates, or show the rows behind one")
    add("--chain", type=int, metavar="N", help="only this chain, counting from 0")
    add("--sweep", type=int, metavar="N", help="only this sweep, counting from 1")
    add("--column", metavar="NAME", help="only this column")
    add("--start", action="store_true", help="include the starting fills, as sweep 0")
    add("--rows", action="store_true", help="show the rows fitted and drawn in the one update chosen")
    add("--json", action="store_true", help="print JSON, with every field and row")

    add = command("verify", "runs", "replay the chains and check every checksum", _add_cluster)
    add("--chain", type=int, metavar="N", help="only this chain, counting from 0")

    add = command("apply", "runs", "fill new rows from a run's models, with no refit", _add_cluster)
    add("input", metavar="INPUT", help=_INPUT)
    add("out", metavar="OUT", help="the store to write")
    add("--overwrite", action="store_true", help="delete any run at OUT first")

    add = command("run", "jobs", "run a job's Prefect flow once, or for a range of dates")
    add("job", metavar="JOB.yaml", help="the job file")
    add("--date", type=_date, metavar="D", help="the date to do (default: today, less schedule.days_back)")
    add("--until", type=_date, metavar="D", help="backfill every scheduled date from --date to this one")
    add("--overwrite", action="store_true", help="withdraw what is there and start again")

    add = command("serve", "jobs", "run jobs on their schedules")
    add("jobs", metavar="JOB.yaml", nargs="+", help="the job files")
    add("--health-port", type=_port, metavar="N", help="answer GET /health and /metrics on this port")
    add("--health-host", default="127.0.0.1", metavar="HOST", help='and this address; "" for all')

    add = command("check", "jobs", "check job files, and write nothing")
    add("jobs", metavar="JOB.yaml", nargs="+", help="the job files")
    add("--date", type=_date, metavar="D", help="also read this date's input, and plan its run")

    add = command("prune", "jobs", "delete a job's nights that are past their retention period")
    add("job", metavar="JOB.yaml", help="the job file")
    add("--keep-days", type=int, metavar="N", help="keep the last N dates (default: the job's keep_days)")
    add("--today", type=_date, metavar="D", help="count back from this date (default: as for run)")
    add("--dry-run", action="store_true", help="only list what would be deleted")

    add = command("demo", "impute_command", "impute a synthetic clinic table and print pooled estimates")
    add("--write", metavar="FILE", help="only save the table, as .parquet or .csv, to try other commands on")
    return parser
