"""From flags and a job file to validated settings."""

import os
from argparse import Namespace
from collections.abc import Mapping
from functools import reduce
from typing import Any

from micefleet.settings import Cluster, Settings, validate
from micefleet.settings.environment import with_environment


def settings_from(options: Namespace) -> Settings:
    layers: list[Mapping[str, Any]] = []
    if options.config:
        from micefleet.settings.job import load_job

        job = load_job(options.config)
        layers.append(job.model_dump(include=set(Settings.model_fields), exclude_defaults=True))
    for key, text in options.set:
        from micefleet.settings.job_file import parse_yaml

        value = parse_yaml(os.fsencode(text), f"the value of --set {key}")
        layers.append(reduce(lambda inner, name: {name: inner}, reversed(key.split(".")), value))
    layers += [_given(options, "m", "sweeps", "seed"), {"methods": dict(options.method)}]
    settings = validate(Settings, reduce(_merged, layers))
    return settings.model_copy(update={"cluster": cluster_from(options, settings.cluster)})


def cluster_from(options: Namespace, configured: Cluster | None = None) -> Cluster:
    """Flags come first, then the job's scheduler, then the environment's, then the job's local workers."""
    chosen, flags = configured or Cluster(), _given(options, "workers", "memory_limit", "scheduler")
    if not flags:
        return with_environment(chosen)
    replaced = ["workers", "memory_limit"] if "scheduler" in flags else ["scheduler"]
    return validate(Cluster, chosen.model_dump() | dict.fromkeys(replaced) | flags)


def _given(options: Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(options, name, None)) is not None}


def _merged(below: Any, above: Any) -> Any:
    if not (isinstance(below, Mapping) and isinstance(above, Mapping)):
        return above
    return {**below, **{key: _merged(below.get(key), value) for key, value in above.items()}}
