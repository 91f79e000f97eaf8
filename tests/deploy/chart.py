"""The chart as Helm renders it."""

import json
import subprocess
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
CHART = ROOT / "helm" / "micefleet"
CLOUDS = [ROOT / "deploy" / "values" / f"{cloud}.yaml" for cloud in ("aws", "azure", "gcp")]
ROLES = ("prefect", "runner", "scheduler", "worker")
JOB = """\
input: s3://lake/visits/date={date}/
output: s3://lake/imputed/date={date}/
schedule: {cron: "0 2 * * *"}
"""
#: What Argo CD and `helm template` need for the same manifests each time.
OWN_SECRETS = {"prefect": {"existingSecret": "login"}, "tls": {"existingSecret": "certificate"}}


class Refused(Exception):
    pass


def run(*command, stdin=None, environment=None):
    command = [str(part) for part in command]
    done = subprocess.run(command, input=stdin, env=environment, capture_output=True, text=True, timeout=180)
    if done.returncode:
        raise Refused(done.stderr + done.stdout)
    return done.stdout


class Rendered:
    def __init__(self, *flags, release="nightly", **values):
        values = json.dumps({"jobs": {"visits": JOB}, **values})
        self.text = run("helm", "template", release, CHART, "--values", "-", *flags, stdin=values)
        self.objects = [found for found in yaml.safe_load_all(self.text) if found]

    def of_kind(self, kind):
        return {found["metadata"]["name"]: found for found in self.objects if found["kind"] == kind}

    @property
    def deployments(self):
        return {name.rpartition("-")[2]: found for name, found in self.of_kind("Deployment").items()}

    def pod(self, role):
        return self.deployments[role]["spec"]["template"]

    def container(self, role):
        return self.pod(role)["spec"]["containers"][0]

    def option(self, role, name):
        args = self.container(role)["args"]
        return args[args.index(name) + 1]

    def env(self, role):
        return {
            each["name"]: each.get("value", each.get("valueFrom")) for each in self.container(role)["env"]
        }


def selects(selector, labels):
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        term["operator"] == "In" and labels.get(term["key"]) in term["values"]
        for term in selector.get("matchExpressions", [])
    )
