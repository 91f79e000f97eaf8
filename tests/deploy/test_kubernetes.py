import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import micefleet
from micefleet.demo import clinic_table
from tests.deploy.chart import CHART, CLOUDS, JOB, ROLES, Refused, Rendered
from tests.deploy.kubernetes import control_plane
from tests.deploy.pods import Release
from tests.services import Process, wait_until

pytestmark = pytest.mark.deploy
EVERY_KIND = (
    "deployments,pods,services,configmaps,secrets,networkpolicies,serviceaccounts,pvc,roles,rolebindings"
)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("kubernetes")) as cluster:
        yield cluster


@pytest.fixture
def namespace(cluster):
    return cluster.restricted_namespace()


def try_out(namespace, text):
    namespace.kubectl("apply", "--dry-run=server", "--warnings-as-errors", "--filename", "-", stdin=text)


def admitted_pods(namespace, **unusual):
    """The pods' names by role, once exactly those exist that the Deployments now describe."""
    usual = {"prefect": 1, "runner": 1, "scheduler": 1, "worker": 2}
    expected = {role: count for role, count in (usual | unusual).items() if count}

    def settled():
        found = namespace.get("deployments,pods")
        for deployment in (each for each in found if each["kind"] == "Deployment"):
            status, wanted = deployment["status"], deployment["spec"]["replicas"]
            seen = status.get("observedGeneration") == deployment["metadata"]["generation"]
            if not (seen and status.get("updatedReplicas", 0) == status.get("replicas", 0) == wanted):
                return None
        pods = {}
        for pod in (each["metadata"] for each in found if each["kind"] == "Pod"):
            pods.setdefault(pod["labels"]["app.kubernetes.io/component"], set()).add(pod["name"])
        counts = {role: len(names) for role, names in pods.items()}
        return pods if counts == expected else None

    return wait_until(settled, "the pods to be admitted", seconds=120)


def contents(namespace, kind):
    found = [each for each in namespace.get(kind) if each["metadata"]["name"].startswith("nightly")]
    return {each["metadata"]["name"].removeprefix("nightly-micefleet-"): each["data"] for each in found}


def test_install_upgrade_rollback_and_uninstall_under_restricted(namespace, tmp_path):
    job = tmp_path / "job.yaml"
    job.write_text(JOB)
    release = ["nightly", CHART, "--set-file", f"jobs.visits={job}"]
    namespace.helm("install", *release)
    installed, secrets = admitted_pods(namespace, worker=2), contents(namespace, "secrets")
    assert set(secrets) == {"prefect", "tls"}

    job.write_text(JOB + "m: 20\n")
    namespace.helm("upgrade", *release, "--set", "worker.replicas=3")
    upgraded = admitted_pods(namespace, worker=3)
    assert [role for role in installed if not installed[role] <= upgraded[role]] == ["runner"]
    assert contents(namespace, "configmaps") == {"jobs": {"visits.yaml": JOB + "m: 20\n"}}
    assert contents(namespace, "secrets") == secrets

    namespace.helm("rollback", "nightly", "1")
    assert admitted_pods(namespace, worker=2)["runner"] != upgraded["runner"]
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
    admitted_pods(namespace, worker=2)
    assert [claim["metadata"]["uid"] for claim in namespace.get("pvc")] == [history["metadata"]["uid"]]


@pytest.mark.parametrize("values", CLOUDS, ids=lambda path: path.stem)
def test_pods_are_admitted_with_each_clouds_values(namespace, values):
    namespace.helm("install", "nightly", CHART, "--values", values, "--set-literal", f"jobs.visits={JOB}")
    assert set(admitted_pods(namespace, worker=1, autoscaler=1)) == {*ROLES, "autoscaler"}


def test_the_first_release_upgrades_to_tls_and_keeps_its_password_and_history(namespace):
    def protocol():
        return "tls" if "tls://" in json.dumps(namespace.get("deployments")) else "tcp"

    namespace.helm(
        "install", "nightly", Path(__file__).with_name("micefleet-0.1.0.tgz"), jobs={"visits": JOB}
    )
    before, (history,) = contents(namespace, "secrets"), namespace.get("pvc")
    namespace.helm("upgrade", "nightly", CHART, "--reuse-values")
    assert protocol() == "tcp"

    namespace.helm("upgrade", "nightly", CHART, "--reset-then-reuse-values")
    admitted_pods(namespace)
    after = contents(namespace, "secrets")
    assert (protocol(), set(after), after["prefect"]) == ("tls", {"prefect", "tls"}, before["prefect"])
    assert [claim["metadata"]["uid"] for claim in namespace.get("pvc")] == [history["metadata"]["uid"]]

    namespace.helm("rollback", "nightly", "1")
    assert (protocol(), contents(namespace, "secrets")) == ("tcp", before)


def test_workers_come_for_a_run_and_go_after_it_and_helm_leaves_them_alone(namespace, tmp_path):
    def workers():
        (found,) = (
            each for each in namespace.get("deployments") if each["metadata"]["name"].endswith("worker")
        )
        return found["spec"]["replicas"], found["metadata"]["generation"]

    def assert_an_upgrade_changes_nothing():
        before = workers()
        namespace.helm("upgrade", "nightly", CHART, **values)
        assert workers() == before

    values = {"jobs": {"visits": JOB}, "autoscaler": {"enabled": True, "idleMinutes": 0.01}}
    namespace.helm("install", "nightly", CHART, **values)
    clinic_table(500).to_parquet(tmp_path / "visits.parquet")
    command = [sys.executable, "-m", "micefleet", "impute", tmp_path / "visits.parquet", tmp_path / "out"]
    with Release(Rendered(**values), tmp_path, {}, api=namespace) as release:
        release.start("scheduler", "autoscaler")
        (autoscaler,) = release.pods["autoscaler"]
        autoscaler.wait_until(lambda: "from 1 to 0" in autoscaler.log, "the workers had gone")
        assert_an_upgrade_changes_nothing()
        admitted_pods(namespace, autoscaler=1, worker=0)

        with Process([*command, "-m", 2, "--sweeps", 2], release.environment("runner")) as run:
            run.wait_until(lambda: "from 0 to 2" in autoscaler.log, "the workers were asked for")
            assert_an_upgrade_changes_nothing()
            admitted_pods(namespace, autoscaler=1, worker=2)
            release.start("worker")
            assert workers() == (2, 3)
            with suppress(subprocess.TimeoutExpired):
                run.popen.wait(180)
            assert run.popen.poll() == 0, f"{run.log}\n{release.logs()}"
        assert not micefleet.open(tmp_path / "out").complete(1)["bmi"].isna().any()
        autoscaler.wait_until(lambda: "from 2 to 0" in autoscaler.log, "the workers had gone again")

        account = f"--as=system:serviceaccount:{namespace.namespace}:nightly-micefleet-autoscaler"
        for beyond in (
            "get secrets",
            "get deployment/nightly-micefleet-worker",
            "scale --replicas=0 deployment/nightly-micefleet-runner",
        ):
            with pytest.raises(Refused, match="forbidden"):
                namespace.kubectl(*beyond.split(), account)

        namespace.helm("upgrade", "nightly", CHART, jobs={"visits": JOB})
        admitted_pods(namespace, worker=2)
        assert autoscaler.popen.wait(60) == 1
        assert "Role and RoleBinding" in autoscaler.log


CONTAINER = {
    "image": "proxy:1",
    "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
}
EVERY_OPTION = {
    "image": {"repository": "images.example:5000/data/micefleet", "tag": "1", "pullSecrets": ["pull"]},
    "nameOverride": "imputer",
    "fullnameOverride": "x" * 53,
    "commonLabels": {"cost-centre": "42", "app.kubernetes.io/name": "overridden"},
    "commonAnnotations": {"owner": "data: team"},
    "env": {
        "ODD": 'yes: "#\n',
        "EMPTY": "",
        "PGPASSWORD": {"secretKeyRef": {"name": "db", "key": "password"}},
    },
    "allRoles": {
        "env": {"REGION": {"configMapKeyRef": {"name": "site", "key": "region"}}},
        "topologySpreadConstraints": [
            {
                "maxSkew": 1,
                "topologyKey": "topology.kubernetes.io/zone",
                "whenUnsatisfiable": "ScheduleAnyway",
            }
        ],
        "runtimeClassName": "gvisor",
        "dnsConfig": {"options": [{"name": "ndots", "value": "2"}]},
        "hostAliases": [{"ip": "127.0.0.1", "hostnames": ["lake"]}],
        "initContainers": [{"name": "before", **CONTAINER}],
        "sidecars": [{"name": "beside", **CONTAINER}],
    },
    "autoscaler": {"enabled": True},
    "extraObjects": [{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "site"}}],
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
        "scratch": {"storageClass": "nvme"},
    },
    "prefect": {"externalUrl": "https://prefect.example/api", "existingSecret": "login"},
    "podSecurityContext": {"runAsUser": 1_000_680_000, "runAsGroup": None, "fsGroup": None},
}


@pytest.mark.parametrize("values", [{}, EVERY_OPTION], ids=["defaults", "every option"])
def test_the_api_server_accepts_the_manifests_without_a_warning(namespace, values):
    try_out(namespace, Rendered("--namespace", namespace.namespace, **values).text)


def test_an_outside_scheduler_and_database_leave_two_pods_and_no_claim(namespace):
    namespace.helm(
        "install",
        "nightly",
        CHART,
        jobs={"visits": JOB},
        scheduler={"externalAddress": "tls://dask.compute.svc:8786"},
        tls={"existingSecret": "certificate"},
        prefect={"server": {"postgres": {"host": "db.example", "existingSecret": "db"}}},
    )
    assert set(admitted_pods(namespace, scheduler=0, worker=0)) == {"prefect", "runner"}
    assert [each["metadata"]["name"] for each in namespace.get("services,pvc")] == [
        "nightly-micefleet-prefect"
    ]


def test_the_namespace_refuses_a_pod_that_could_gain_privileges(namespace):
    pod = Rendered().pod("scheduler") | {"apiVersion": "v1", "kind": "Pod"}
    pod["metadata"]["name"] = "scheduler"
    try_out(namespace, json.dumps(pod))
    pod["spec"]["containers"][0]["securityContext"]["allowPrivilegeEscalation"] = True
    with pytest.raises(Refused, match='violates PodSecurity "restricted'):
        try_out(namespace, json.dumps(pod))
