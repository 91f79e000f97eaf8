"""One validated model for keyword arguments, flags and `job.yaml`."""

from micefleet.settings.imputation import Analysis, Cluster, ColumnSettings, Settings
from micefleet.settings.strict import StrictModel, validate

__all__ = ["Analysis", "Cluster", "ColumnSettings", "Settings", "StrictModel", "validate"]
