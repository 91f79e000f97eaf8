"""Prepare, advance every chain and judge until done, then finish: once, for the API and the flow."""

from micefleet.pipeline.models import models_of
from micefleet.pipeline.new_rows import apply
from micefleet.pipeline.preflight import Inspection, inspect
from micefleet.pipeline.whole_run import impute

__all__ = ["Inspection", "apply", "impute", "inspect", "models_of"]
