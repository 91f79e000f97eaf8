"""A real Kubernetes control plane on loopback. It has no nodes, so pods are admitted but stay Pending."""

import json
import secrets
import shutil
from contextlib import ExitStack, contextmanager, suppress
from urllib.parse import urlsplit

from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from tests.deploy.chart import Refused, run
from tests.services import Process, answers, clean_environment, free_port, wait_until


class Kubernetes:
    def __init__(self, folder, namespace="default"):
        self.folder, self.namespace = folder, namespace

    def _run(self, program, *arguments, stdin=None):
        environment = clean_environment({"KUBECONFIG": str(self.folder / "config"), "HOME": str(self.folder)})
        return run(program, "--namespace", self.namespace, *arguments, stdin=stdin, environment=environment)

    def kubectl(self, *arguments, stdin=None):
        return self._run("kubectl", *arguments, stdin=stdin)

    def helm(self, *arguments, **values):
        given = ["--values", "-"] if values else []
        return self._run("helm", *arguments, *given, stdin=json.dumps(values))

    def get(self, kinds):
        return json.loads(self.kubectl("get", kinds, "--output", "json"))["items"]

    def succeeds(self, *arguments):
        with suppress(Refused):
            return bool(self.kubectl(*arguments))
        return False

    def write_account(self, name, folder):
        """Write the files that a pod with this service account gets, and return its variables."""
        folder.mkdir(exist_ok=True)
        (folder / "token").write_text(self.kubectl("create", "token", name).strip())
        (folder / "namespace").write_text(self.namespace)
        shutil.copy(self.folder / "apiserver.crt", folder / "ca.crt")
        server = urlsplit(
            json.loads((self.folder / "config").read_text())["clusters"][0]["cluster"]["server"]
        )
        return {"KUBERNETES_SERVICE_HOST": server.hostname, "KUBERNETES_SERVICE_PORT": str(server.port)}

    def restricted_namespace(self):
        inside = Kubernetes(self.folder, f"test-{secrets.token_hex(4)}")
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        namespace = {"apiVersion": "v1", "kind": "Namespace"}
        namespace["metadata"] = {"name": inside.namespace, "labels": labels}
        self.kubectl("create", "--filename", "-", stdin=json.dumps(namespace))
        wait_until(lambda: inside.succeeds("get", "serviceaccount", "default"), "the namespace's account")
        return inside


def _write_credentials(folder, port):
    token = secrets.token_hex()
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    key = rsa.generate_private_key(65537, 2048)
    pem = key.private_bytes(Encoding.PEM, PrivateFormat.TraditionalOpenSSL, NoEncryption())
    (folder / "accounts.key").write_bytes(pem)
    server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(folder / "apiserver.crt")}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "config").write_text(json.dumps(config))


@contextmanager
def control_plane(folder):
    with ExitStack() as stack:

        def start(program, **flags):
            spelled = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
            return stack.enter_context(Process([program, *spelled]))

        etcd = f"http://127.0.0.1:{free_port()}"
        start(
            "etcd", listen_client_urls=etcd, advertise_client_urls=etcd, listen_peer_urls="http://127.0.0.1:0"
        ).wait_until(lambda: answers(f"{etcd}/health"), "etcd was up")

        port = free_port()
        _write_credentials(folder, port)
        cluster = Kubernetes(folder)
        start(
            "kube-apiserver",
            etcd_servers=etcd,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            secure_port=port,
            endpoint_reconciler_type="none",
            cert_dir=folder,
            token_auth_file=folder / "tokens.csv",
            authorization_mode="RBAC",
            service_account_issuer="https://127.0.0.1",
            service_account_key_file=folder / "accounts.key",
            service_account_signing_key_file=folder / "accounts.key",
            service_cluster_ip_range="10.0.0.0/24",
        ).wait_until(lambda: cluster.succeeds("get", "--raw", "/readyz"), "the API server was up")

        start(
            "kube-controller-manager",
            kubeconfig=folder / "config",
            secure_port=0,
            leader_elect="false",
            controllers="deployment,replicaset,serviceaccount,garbagecollector",
        )
        yield cluster
