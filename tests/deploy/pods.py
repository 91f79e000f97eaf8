"""A rendered chart, run as loopback processes.

This stands in for the kubelet. Commands and environments are the chart's; only places change. Each pod gets
a loopback address and a folder for each volume, and a Service's name becomes its pod's address.
"""

import base64
import re
import sys
from contextlib import ExitStack
from itertools import count
from pathlib import Path

from tests.services import Process, answers, free_port


def _replace(text, replacements):
    """In one pass, so that no replacement is replaced in its turn."""
    pattern = "|".join(map(re.escape, sorted(replacements, key=len, reverse=True)))
    return re.sub(pattern, lambda match: replacements[match[0]], text)


class Pod(Process):
    def __init__(self, command, environment, address, http_port, probes):
        self.address, self.url, self.probes = address, f"http://{address}:{http_port}", probes
        super().__init__(command, environment)

    def wait_for_probes(self):
        self.wait_until(lambda: all(answers(self.url + path) for path in self.probes), "its probes passed")


class Release(ExitStack):
    """`secrets` are those that exist before the chart is installed, by name."""

    def __init__(self, chart, folder, secrets):
        super().__init__()
        self.chart, self.folder = chart, folder
        self.pods = {}
        self.secrets = secrets | {
            name: {key: base64.b64decode(value).decode() for key, value in secret["data"].items()}
            for name, secret in chart.of_kind("Secret").items()
        }
        hosts = count(2)
        self._addresses = {
            role: [f"127.0.0.{next(hosts)}" for _ in range(deployment["spec"]["replicas"])]
            for role, deployment in chart.deployments.items()
        }
        ports = {chart.container(role)["ports"][0]["containerPort"] for role in chart.deployments}
        self._services = {}
        for name, service in chart.of_kind("Service").items():
            selector = service["spec"]["selector"].items()
            (role,) = (r for r in chart.deployments if selector <= chart.pod(r)["metadata"]["labels"].items())
            (self._services[f"//{name}:"],) = (f"//{address}:" for address in self._addresses[role])
            ports.add(service["spec"]["ports"][0]["port"])
        self._ports = {str(port): str(free_port()) for port in ports}

    def start(self, *roles):
        """Start the roles' pods together, and wait until their probes pass."""
        for role in roles:
            self.pods[role] = [self._start_pod(role, address) for address in self._addresses[role]]
        for role in roles:
            for pod in self.pods[role]:
                pod.wait_for_probes()

    def environment(self, role):
        """What the role's first pod has, or will have."""
        return self._localised(role, self._addresses[role][0])[1]

    def logs(self):
        pods = [(role, pod) for role, pods in self.pods.items() for pod in pods]
        return "\n".join(f"===== {role} at {pod.address}\n{pod.log[-8000:]}" for role, pod in pods)

    def _start_pod(self, role, address):
        container = self.chart.container(role)
        (program, *arguments), environment = self._localised(role, address)
        (port,) = container["ports"]
        probes = [container[f"{kind}Probe"]["httpGet"] for kind in ("startup", "readiness", "liveness")]
        assert {probe["port"] for probe in probes} == {port["name"]}
        command = [Path(sys.executable).with_name(program), *arguments]
        http_port, paths = self._ports[str(port["containerPort"])], {probe["path"] for probe in probes}
        return self.enter_context(Pod(command, environment, address, http_port, paths))

    def _localised(self, role, address):
        container = self.chart.container(role)
        places = self._mount(role, address) | self._services | {"0.0.0.0": address, "$(POD_IP)": address}

        def localised(text):
            text = re.sub(r"(?:^|(?<=:))\d+(?=/|$)", lambda port: self._ports.get(port[0], port[0]), text)
            return _replace(text, places)

        environment = {}
        for source in container.get("envFrom", []):
            environment |= self.secrets[source["secretRef"]["name"]]
        for name, value in self.chart.env(role).items():
            match value:
                case {"secretKeyRef": {"name": secret, "key": key}}:
                    environment[name] = self.secrets[secret][key]
                case {"fieldRef": {"fieldPath": "status.podIP"}}:
                    environment[name] = address
                case _:
                    environment[name] = localised(value)
        assert environment["POD_IP"] == address
        return [localised(argument) for argument in container["args"]], environment

    def _mount(self, role, address):
        """The folder that stands for each mount path."""
        volumes = {volume["name"]: volume for volume in self.chart.pod(role)["spec"]["volumes"]}
        folders = {}
        for mount in self.chart.container(role)["volumeMounts"]:
            folder = self.folder / address / mount["name"]
            if not folder.exists():
                folder.mkdir(parents=True)
                for name, text in self._files(volumes[mount["name"]]).items():
                    (folder / name).write_text(text)
            folders[mount["mountPath"]] = str(folder)
        return folders

    def _files(self, volume):
        match volume:
            case {"configMap": {"name": name}}:
                return self.chart.of_kind("ConfigMap")[name]["data"]
            case {"secret": {"secretName": name}}:
                return self.secrets[name]
        return {}
