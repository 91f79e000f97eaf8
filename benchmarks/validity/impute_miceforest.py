"""Imputes a stack of numeric tables with miceforest's defaults. The files are those of impute.R."""

import json
import sys
from pathlib import Path

import miceforest
import numpy as np
import pandas as pd

spec = json.loads(Path(sys.argv[1]).read_text())
stack = np.fromfile(sys.argv[2]).reshape(-1, len(spec["columns"]), spec["rows"])
with Path(sys.argv[3]).open("wb") as out:
    for seed, values in zip(spec["replicates"], stack, strict=True):
        table = pd.DataFrame(values.T, columns=list(spec["columns"]))
        kernel = miceforest.ImputationKernel(table, num_datasets=spec["m"], random_state=seed)
        kernel.mice(spec["sweeps"], num_threads=1)
        for i in range(spec["m"]):
            kernel.complete_data(i).to_numpy(float).T[np.isnan(values)].tofile(out)
