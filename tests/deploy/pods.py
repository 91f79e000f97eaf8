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


def _http_host(address):
    """What stands for "every address". Dask cannot be told IPv6's loopback for its HTTP port."""
    return "127.0.0.1" if ":" in address else address


class Pod(Process):
    def __init__(self, command, environment, address, http_port, probes):
        self.address, self.url, self.probes = address, f"http://{_http_host(address)}:{http_port}", probes
        super().__init__(command, environment)

    def wait_for_probes(self):
        self.wait_until(lambda: all(answers(self.url + path) for path in self.probes), "its probes passed")


class Release(ExitStack):
    """`secrets` are those that exist before the chart is installed, by name.

    `api` is the namespace from which a pod gets its token. With `ipv6`, every pod's address is ::1.
    """

    def __init__(self, chart, folder, secrets, api=None, ipv6=False):
        super().__init__()
        self.chart, self.folder, self.api = chart, folder, api
        self.pods = {}
        self.secrets = secrets | {
            name: {key: base64.b64decode(value).decode() for key, value in secret["data"].items()}
            for name, secret in chart.of_kind("Secret").items()
        }
        hosts = count(2)
        self._addresses = {
            role: [
                "::1" if ipv6 else f"127.0.0.{next(hosts)}"
                # Only the workers under an autoscaler have no number, and it asks for two.
                for _ in range(deployment["spec"].get("replicas", 2))
            ]
            for role, deployment in chart.deployments.items()
        }
        ports = set()
        self._services = {}
        for name, service in chart.of_kind("Service").items():
            selector = service["spec"]["selector"].items()
            (role,) = (r for r in chart.deployments if selector <= chart.pod(r)["metadata"]["labels"].items())
            (address,) = self._addresses[role]
            for host in (name, f"{name}.{service['metadata']['namespace']}.svc"):
                self._services[f"//{host}:"] = f"//[{address}]:" if ipv6 else f"//{address}:"
            ports |= {port["port"] for port in service["spec"]["ports"]}
        ports |= {
            port["containerPort"]
            for role in chart.deployments
            for port in chart.container(role).get("ports", [])
        }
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
        command = [Path(sys.executable).with_name(program), *arguments]
        if "ports" not in container:
            return self.enter_context(Pod(command, environment, address, None, ()))
        (port,) = container["ports"]
        probes = [container[f"{kind}Probe"]["httpGet"] for kind in ("startup", "readiness", "liveness")]
        assert {probe["port"] for probe in probes} == {port["name"]}
        http_port, paths = self._ports[str(port["containerPort"])], {probe["path"] for probe in probes}
        return self.enter_context(Pod(command, environment, address, http_port, paths))

    def _localised(self, role, address):
        container = self.chart.container(role)
        places = self._mount(role, address) | self._services | {"$(POD_IP)": address}
        environment = {}
        if self.chart.pod(role)["spec"]["automountServiceAccountToken"]:
            account = self.folder / "account"
            environment = self.api.write_account(self.chart.pod(role)["spec"]["serviceAccountName"], account)
            places["/var/run/secrets/kubernetes.io/serviceaccount"] = str(account)

        def localised(text):
            text = re.sub(r"(?:^|(?<=:))\d+(?=/|$)", lambda port: self._ports.get(port[0], port[0]), text)
            return _replace(text, places)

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
        # Tests listen on loopback only.
        arguments = [re.sub(r"^(\*|$)", _http_host(address), argument) for argument in container["args"]]
        return [localised(argument) for argument in arguments], environment

    def _mount(self, role, address):
        """The folder that stands for each mount path."""
        volumes = {volume["name"]: volume for volume in self.chart.pod(role)["spec"]["volumes"]}
        folders = {}
        for mount in self.chart.container(role)["volumeMounts"]:
            folder = self.folder / f"{role}-{address}" / mount["name"]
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
