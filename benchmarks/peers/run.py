"""Times one Python peer on the table in a folder. It runs in the peers' environment, without micefleet.

Each peer is a generator that pauses after its set-up, so that the sweeps are timed apart.
"""

import json
import sys
import time
from importlib import metadata
from pathlib import Path

import numpy as np
import pandas as pd


def scikit_learn(table, sweeps, seed):
    from sklearn.experimental import enable_iterative_imputer  # noqa: F401
    from sklearn.impute import IterativeImputer

    def fill(rounds):
        imputer = IterativeImputer(
            max_iter=rounds, sample_posterior=True, skip_complete=True, random_state=seed
        )
        return pd.DataFrame(imputer.fit_transform(table), columns=table.columns)

    fill(0)  # the first call loads modules
    # One call does both the set-up and the sweeps, so a call without sweeps tells what to take off.
    start = time.perf_counter()
    fill(0)
    yield time.perf_counter() - start
    yield fill(sweeps)


def statsmodels(table, sweeps, seed):
    from statsmodels.imputation.mice import MICEData

    np.random.seed(seed)  # noqa: NPY002
    chain = MICEData(table)
    yield 0
    chain.update_all(sweeps)
    yield chain.data


def miceforest(table, sweeps, seed):
    from miceforest import ImputationKernel

    kernel = ImputationKernel(table, num_datasets=1, random_state=seed)
    yield 0
    kernel.mice(sweeps, num_threads=1)
    yield kernel.complete_data(0)


def main(folder):
    spec = json.loads((folder / "spec.json").read_text())
    table = pd.read_parquet(folder / "table.parquet")
    peer = {"scikit-learn": scikit_learn, "statsmodels": statsmodels, "miceforest": miceforest}[spec["peer"]]
    result = {"version": metadata.version(spec["peer"]), "setup": 0.0, "sweeps": 0.0}
    for i in range(spec["m"]):
        steps = peer(table, spec["sweeps"], i)
        start = time.perf_counter()
        repeated_setup = next(steps)
        ready = time.perf_counter()
        completed = next(steps)
        result["sweeps"] += time.perf_counter() - ready - repeated_setup
        result["setup"] += ready - start
        completed.head(spec["kept_rows"]).to_csv(folder / f"{i}.csv", index=False)
    (folder / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
