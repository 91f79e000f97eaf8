"""One validated model for keyword arguments, flags and `job.yaml`."""

from micefleet.settings.base import Model, validate
from micefleet.settings.imputation import Analysis, Cluster, ColumnSettings, Settings

__all__ = ["Analysis", "Cluster", "ColumnSettings", "Model", "Settings", "validate"]
