import json

import pytest

from tests.deploy.chart import CHART, CLOUDS, JOB, Refused, Rendered
from tests.deploy.kubernetes import control_plane
from tests.services import wait_until

pytestmark = pytest.mark.deploy
EVERY_KIND = "deployments,pods,services,configmaps,secrets,networkpolicies,serviceaccounts,pvc"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("kubernetes")) as cluster:
        yield cluster


@pytest.fixture
def namespace(cluster):
    return cluster.restricted_namespace()


def try_out(namespace, text):
    namespace.kubectl("apply", "--dry-run=server", "--warnings-as-errors", "--filename", "-", stdin=text)


def admitted_pods(namespace, workers):
    """The pods' names by role, once exactly those exist that the Deployments now describe."""

    def settled():
        found = namespace.get("deployments,pods")
        for deployment in (each for each in found if each["kind"] == "Deployment"):
            status, wanted = deployment["status"], deployment["spec"]["replicas"]
            seen = status.get("observedGeneration") == deployment["metadata"]["generation"]
            if not (seen and status.get("updatedReplicas") == status.get("replicas") == wanted):
                return None
        pods = {}
        for pod in (each["metadata"] for each in found if each["kind"] == "Pod"):
            pods.setdefault(pod["labels"]["app.kubernetes.io/component"], set()).add(pod["name"])
        counts = {role: len(names) for role, names in pods.items()}
        return pods if counts == {"prefect": 1, "runner": 1, "scheduler": 1, "worker": workers} else None

    return wait_until(settled, "the pods to be admitted", seconds=120)


def contents(namespace, kind):
    found = [each for each in namespace.get(kind) if each["metadata"]["name"].startswith("nightly")]
    return {each["metadata"]["name"].removeprefix("nightly-micefleet-"): each["data"] for each in found}


def test_install_upgrade_rollback_and_uninstall_under_restricted(namespace, tmp_path):
    job = tmp_path / "job.yaml"
    job.write_text(JOB)
    release = ["nightly", CHART, "--set-file", f"jobs.visits={job}", "--set", "tls.enabled=true"]
    namespace.helm("install", *release)
    installed, secrets = admitted_pods(namespace, workers=2), contents(namespace, "secrets")
    assert set(secrets) == {"prefect", "tls"}

    job.write_text(JOB + "m: 20\n")
    namespace.helm("upgrade", *release, "--set", "worker.replicas=3")
    upgraded = admitted_pods(namespace, workers=3)
    assert [role for role in installed if not installed[role] <= upgraded[role]] == ["runner"]
    assert contents(namespace, "configmaps") == {"jobs": {"visits.yaml": JOB + "m: 20\n"}}
    assert contents(namespace, "secrets") == secrets

    namespace.helm("rollback", "nightly", "1")
    assert admitted_pods(namespace, workers=2)["runner"] != upgraded["runner"]
    assert contents(namespace, "configmaps") == {"jobs": {"visits.yaml": JOB}}
    assert contents(namespace, "secrets") == secrets

    namespace.helm("uninstall", "nightly")
    history_alone = {("PersistentVolumeClaim", "nightly-micefleet-prefect"), ("ServiceAccount", "default")}
    wait_until(
        lambda: (
            {(each["kind"], each["metadata"]["name"]) for each in namespace.get(EVERY_KIND)} == history_alone
        ),
        "everything but Prefect's history to go",
    )

    (history,) = namespace.get("pvc")
    namespace.helm("install", *release)
    admitted_pods(namespace, workers=2)
    assert [claim["metadata"]["uid"] for claim in namespace.get("pvc")] == [history["metadata"]["uid"]]


@pytest.mark.parametrize("values", CLOUDS, ids=lambda path: path.stem)
def test_pods_are_admitted_with_each_clouds_values(namespace, values):
    namespace.helm("install", "nightly", CHART, "--values", values, "--set-literal", f"jobs.visits={JOB}")
    assert len(admitted_pods(namespace, workers=8)["worker"]) == 8


EVERY_OPTION = {
    "image": {"repository": "images.example:5000/data/micefleet", "tag": "1", "pullSecrets": ["pull"]},
    "env": {"AWS_REGION": "eu-west-1", "ODD": 'yes: "#\n'},
    "existingSecrets": ["123"],
    "serviceAccount": {"create": False, "name": "default"},
    "volumes": [{"name": "shared", "persistentVolumeClaim": {"claimName": "nfs"}}],
    "volumeMounts": [{"name": "shared", "mountPath": "/data"}],
    "worker": {
        "podLabels": {"team": "data", "app.kubernetes.io/component": "overridden"},
        "podAnnotations": {"note": "true"},
        "nodeSelector": {"pool": "big"},
        "tolerations": [{"key": "spot", "operator": "Exists"}],
        "affinity": {"nodeAffinity": {}},
        "priorityClassName": "batch",
    },
    "prefect": {"externalUrl": "https://prefect.example/api", "existingSecret": "login"},
    "podSecurityContext": {"runAsUser": 1_000_680_000, "runAsGroup": None, "fsGroup": None},
}


@pytest.mark.parametrize("values", [{}, EVERY_OPTION], ids=["defaults", "every option"])
def test_the_api_server_accepts_the_manifests_without_a_warning(namespace, values):
    try_out(namespace, Rendered("--namespace", namespace.namespace, **values).text)


def test_the_namespace_refuses_a_pod_that_could_gain_privileges(namespace):
    pod = Rendered().pod("scheduler") | {"apiVersion": "v1", "kind": "Pod"}
    pod["metadata"]["name"] = "scheduler"
    try_out(namespace, json.dumps(pod))
    pod["spec"]["containers"][0]["securityContext"]["allowPrivilegeEscalation"] = True
    with pytest.raises(Refused, match='violates PodSecurity "restricted'):
        try_out(namespace, json.dumps(pod))
