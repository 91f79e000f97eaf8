"""Bring job.schema.json up to date: `python -m flows.write_schema`."""

import json
from pathlib import Path

from micefleet.settings.job import job_schema

Path(__file__).with_name("job.schema.json").write_text(json.dumps(job_schema(), indent=1) + "\n")
