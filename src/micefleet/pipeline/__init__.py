"""Prepare, advance every chain and judge until done, then finish: once, for the API and the flow."""

from micefleet.pipeline.applying import apply
from micefleet.pipeline.imputing import impute
from micefleet.pipeline.models import models_of
from micefleet.pipeline.preparing import Inspection, inspect

__all__ = ["Inspection", "apply", "impute", "inspect", "models_of"]
