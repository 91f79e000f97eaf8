"""The nightly flow. Only `flow`, `artifacts`, `server`, `backfill` and `schedules` load Prefect."""

import os

# Prefect reads these when it is imported. Nothing calls home unless the user has asked for it.
for _name, _value in {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
}.items():
    os.environ.setdefault(_name, _value)
