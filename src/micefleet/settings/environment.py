"""What the environment adds to the settings of a command or a flow."""

import os

from micefleet.settings.imputation import Cluster


def with_environment(cluster: Cluster) -> Cluster:
    """A scheduler takes the place of local workers, so that a job tried on a laptop deploys unchanged."""
    if scheduler := cluster.scheduler or os.environ.get("DASK_SCHEDULER_ADDRESS"):
        return Cluster(scheduler=scheduler, placement=cluster.placement)
    return cluster
