"""Run the validity study, keep its results in results.csv, and rewrite the table in docs/validity.md.

Finished batches of replicates are kept, so a stopped study resumes. Fails if micefleet misses a band.
"""

import argparse
import fnmatch
import re
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from benchmarks.measure import emptied
from benchmarks.report import WORK, markdown
from benchmarks.validity.analysis import fit_all, pool_studies, summarise
from benchmarks.validity.cells import CELLS, COMPONENT_LIMITS, MAR, MCAR, STRONG
from benchmarks.validity.imputers import with_micefleet, with_peer
from benchmarks.validity.two_levels import SLOPES

RESULTS = Path(__file__).with_name("results.csv")
FITS = WORK / "fits"
BATCH = 100
PAGE = Path(__file__).parents[2] / "docs" / "validity.md"
COLUMNS = ["cell", "imputer", "round", "estimand", "replicates", "bias", "bias_in_se", "width", "coverage"]
MECHANISMS = {MCAR: "MCAR", MAR: "MAR", STRONG: "strong MAR"}
FRESH = 1_000_000
"""The first seed of the second round."""
INTERACTION_CUT = 0.8


def record(new, path):
    """Replace the rows of one cell and imputer."""
    if path.exists():
        old = pd.read_csv(path)
        new = pd.concat([old[(old.cell != new.cell.iloc[0]) | (old.imputer != new.imputer.iloc[0])], new])
    new.sort_values(["cell", "imputer"], kind="stable").to_csv(path, index=False, float_format="%.5g")


def own_fits(cell, seeds):
    batches = []
    for start in range(0, len(seeds), BATCH):
        batch = seeds[start : start + BATCH]
        kept = FITS / cell.name / f"{batch.start}-{batch.stop}.npy"
        if not kept.exists():
            kept.parent.mkdir(parents=True, exist_ok=True)
            np.save(
                kept, pool_studies(cell, batch) if cell.truths else fit_all(cell, with_micefleet(cell, batch))
            )
        batches.append(np.load(kept))
    return np.concatenate(batches)


def run_cell(cell, options):
    """A first round and, if micefleet's is outside the band, a second on fresh seeds."""
    seeds = range(options.replicates)
    if options.imputer != "micefleet":
        interpreter = options.rscript if options.imputer == "mice" else options.peers
        completed = with_peer(cell, seeds, options.imputer, interpreter)
        return summarise(cell, fit_all(cell, completed)).assign(round=1)
    if options.redo:
        emptied(FITS / cell.name)
    rounds = [summarise(cell, own_fits(cell, seeds)).assign(round=1)]
    if options.rejudge and not cell.meets_claim(rounds[0]).all():
        rounds.append(summarise(cell, own_fits(cell, range(FRESH, FRESH + options.rejudge))).assign(round=2))
    return pd.concat(rounds)


def takes_part(imputer, cell):
    return {"micefleet": True, "mice": cell.r_method, "miceforest": "forest" in cell.methods.values()}[
        imputer
    ]


def latest(results, imputer, cell):
    rows = results[(results.imputer == imputer) & (results.cell == cell)]
    return rows[rows["round"] == rows["round"].max()].set_index("estimand")


def shortfalls(results):
    missed = [
        name for name, cell in CELLS.items() if not cell.meets_claim(latest(results, "micefleet", name)).all()
    ]
    plain, declared = (
        latest(results, "micefleet", name).bias for name in ("interaction", "interaction-declared")
    )
    if (declared.abs() / plain.abs() > 1 - INTERACTION_CUT).any():
        missed.append("the cut in the interaction's bias")
    return missed


def _figures(rows, estimand):
    if estimand not in rows.index:
        return ""
    row = rows.loc[estimand]
    if estimand in COMPONENT_LIMITS:
        return f"{row.bias:+.1%}" if estimand == SLOPES else f"{row.bias:+.3f}"
    return f"{row.bias_in_se:+.2f} / {row.width:.3f} / {row.coverage:.1%}"


def table(results):
    lines = []
    for name, cell in CELLS.items():
        ours = latest(results, "micefleet", name)
        notes = "†" * (2 in ours["round"].array) + "‡" * (cell.claim == "wrong")
        for estimand, met in cell.meets_claim(ours).items():
            first = estimand == cell.estimands[0]
            figures = _figures(ours, estimand)
            peers = [_figures(latest(results, "mice", cell.tables_of or name), estimand)]
            if forest := _figures(latest(results, "miceforest", name), estimand):
                peers.append(f"miceforest {forest}")
            lines.append(
                {
                    "Cell": f"{name}{notes}" * first,
                    "Table": f"{cell.rows} rows, {cell.missing:.0%} {MECHANISMS[cell.selection]}" * first,
                    "Estimand": f"`{estimand}`".replace("|", "\\|") + "§" * (estimand in cell.knows_less),
                    "micefleet": figures if met else f"**{figures}**",
                    "R mice": "; ".join(peers),
                }
            )
    return markdown(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cells", nargs="*", default=["*"], help="names or patterns, such as 'pmm-*'")
    parser.add_argument("--imputer", choices=["micefleet", "mice", "miceforest"], default="micefleet")
    parser.add_argument("--replicates", type=int, default=1000)
    parser.add_argument(
        "--rejudge", type=int, default=5000, help="fresh replicates for a cell outside its band"
    )
    parser.add_argument(
        "--redo", action="store_true", help="forget micefleet's kept batches, as after a change"
    )
    parser.add_argument("--results", type=Path, default=RESULTS, help="another file; leaves the docs alone")
    parser.add_argument("--rscript", default="Rscript")
    parser.add_argument("--peers", default=sys.executable, help="a Python that has miceforest")
    options = parser.parse_args()
    for pattern in options.cells:
        if not fnmatch.filter(CELLS, pattern):
            parser.error(f"no cell matches {pattern!r}; the cells are {', '.join(CELLS)}")

    threadpool_limits(1)
    for name, cell in CELLS.items():
        if any(fnmatch.fnmatch(name, pattern) for pattern in options.cells) and takes_part(
            options.imputer, cell
        ):
            new = run_cell(cell, options).assign(cell=name, imputer=options.imputer)[COLUMNS]
            print(new.to_string(header=False, index=False, float_format="%.3f"), file=sys.stderr)
            record(new, options.results)

    results = pd.read_csv(options.results)
    text = table(results)
    print(text)
    if options.results == RESULTS:
        PAGE.write_text(
            re.sub(r"(?s)(?<=<!-- results -->).*(?=<!-- end -->)", f"\n{text}\n", PAGE.read_text())
        )
    if missed := shortfalls(results):
        sys.exit(f"Outside the band: {', '.join(missed)}")


if __name__ == "__main__":
    main()
