"""What every benchmark shares: its flags, its Markdown tables, its JSON record and its verdict."""

import argparse
import json
import os
import platform
import re
import sys
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path

import psutil

WORK = Path(__file__).parent / "work"
LIBRARIES = ["micefleet", "numpy", "scipy", "numba", "pandas", "pyarrow", "dask"]
KERNEL_OVERRIDES = {"OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"}
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


@dataclass
class Figure:
    """A measurement, with its target if it has one."""

    value: float
    unit: str = ""
    at_least: float | None = None
    at_most: float | None = None

    @property
    def missed(self):
        low = self.at_least is not None and not self.value >= self.at_least
        return low or (self.at_most is not None and not self.value <= self.at_most)

    def __str__(self):
        limits = {"≥": self.at_least, "≤": self.at_most}
        target = "".join(f" ({sign} {_text(limit)})" for sign, limit in limits.items() if limit is not None)
        return f"{_text(self.value)}{self.unit}{target}{' **missed**' * self.missed}"


def _text(value):
    if isinstance(value, int | float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "" if value is None else str(value)


def markdown(rows):
    names = list(dict.fromkeys(name for row in rows for name in row))
    lines = [names, ["---"] * len(names), *([_text(row.get(name)) for name in names] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def environment():
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return {
        "cpu": model[1] if model else platform.machine(),
        "cores": CORES,
        "memory_gb": round(psutil.virtual_memory().total / 1e9),
        "load_at_start": round(psutil.getloadavg()[0], 2),
        "system": platform.system(),
        "python": platform.python_version(),
    } | {name: metadata.version(name) for name in LIBRARIES}


def parser_for(description, parts):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    parser.add_argument("--scale", type=float, default=1, help="multiply row counts; targets are set for 1")
    parser.add_argument("--repeats", type=int, default=3, help="timings to take the median of")
    parser.add_argument("--generator", help="another script with the command line SHAPE ROWS PATH")
    parser.add_argument("--peers", help="the Python of the peers' environment; without it they are left out")
    parser.add_argument("--rscript", default="Rscript", help="R with mice; left out if not found")
    return parser


def run_parts(title, parts, parser):
    """Run the chosen parts, each of which yields rows. Exits with an error if a target is missed."""
    if KERNEL_OVERRIDES & set(os.environ):  # BLAS reads them as it loads, so start again without them
        clean = {name: value for name, value in os.environ.items() if name not in KERNEL_OVERRIDES}
        os.execve(sys.executable, sys.orig_argv, clean)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no part is named {', '.join(unknown)}; choose from {', '.join(parts)}")
    machine, missed = environment(), []
    print(markdown([machine]), flush=True)
    (WORK / "results").mkdir(parents=True, exist_ok=True)
    for name in options.parts or parts:
        rows = []
        for row in parts[name](options):
            rows.append(row)
            print(*(f"{key}: {_text(cell)}" for key, cell in row.items()), sep="; ", file=sys.stderr)
        print(f"\n### {name}\n\n{markdown(rows)}", flush=True)
        record = {"environment": machine, "options": vars(options), "rows": rows}
        text = json.dumps(record, indent=1, default=lambda x: asdict(x) if isinstance(x, Figure) else str(x))
        (WORK / "results" / f"{title}-{name}.json").write_text(text)
        if any(isinstance(cell, Figure) and cell.missed for row in rows for cell in row.values()):
            missed.append(name)
    if missed:
        sys.exit(f"\nMissed a target: {', '.join(missed)}")
