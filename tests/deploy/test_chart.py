import re

import pytest
import yaml

import micefleet
from tests.deploy.chart import CHART, JOB, OWN_SECRETS, ROLES, Refused, Rendered, run, selects

pytestmark = pytest.mark.deploy
GIB = 2**30


def test_the_chart_lints_and_has_the_version_of_the_package():
    run("helm", "lint", "--strict", CHART)
    assert {Rendered().container(role)["image"] for role in ROLES} == {f"micefleet:{micefleet.__version__}"}


def test_a_job_file_reaches_the_runner_unchanged(tmp_path):
    text = JOB + "# {{ .Release.Name }} $(HOME)  \r\ncolumns:\n  y: {levels: [no, yes, 1.0, é]}\n---\n"
    (tmp_path / "job.yaml").write_bytes(text.encode())
    chart = Rendered("--set-file", f"jobs.survey={tmp_path / 'job.yaml'}")
    assert chart.of_kind("ConfigMap")["nightly-micefleet-jobs"]["data"] == {
        "survey.yaml": text,
        "visits.yaml": JOB,
    }
    served = chart.container("runner")["args"][:4]
    assert served == [
        "micefleet",
        "serve",
        "/etc/micefleet/jobs/survey.yaml",
        "/etc/micefleet/jobs/visits.yaml",
    ]


def test_a_job_may_be_a_mapping():
    job = yaml.safe_load(JOB) | {"seed": 20_270_101, "contract": {"allow_new_columns": True}}
    (files,) = Rendered(jobs={"visits": job}).of_kind("ConfigMap").values()
    assert yaml.safe_load(files["data"]["visits.yaml"]) == job
    assert "seed: 20270101" in files["data"]["visits.yaml"].splitlines()


@pytest.mark.parametrize("columns", ["{y: {method: norm}}", "{smoker: {missing_codes: [N]}}"])
def test_a_mapping_whose_words_helm_turned_into_booleans_is_refused(columns, tmp_path):
    (tmp_path / "values.yaml").write_text(f"jobs: {{survey: {{input: a, output: b, columns: {columns}}}}}")
    with pytest.raises(Refused, match=r"--set-file jobs\.survey"):
        Rendered("--values", tmp_path / "values.yaml")


def test_a_changed_job_restarts_the_runner_and_nothing_else():
    before, after = Rendered(**OWN_SECRETS), Rendered(jobs={"visits": JOB + "m: 20\n"}, **OWN_SECRETS)
    assert [role for role in ROLES if before.pod(role) != after.pod(role)] == ["runner"]


def test_with_your_own_secrets_every_rendering_is_the_same():
    assert Rendered(**OWN_SECRETS).text == Rendered(**OWN_SECRETS).text


@pytest.mark.parametrize(
    ("kept", "sharing"),
    [("prefect", ["runner", "scheduler", "worker"]), ("tls", ["prefect", "runner", "worker"])],
)
def test_a_secret_that_is_made_anew_restarts_every_pod_that_shares_it(kept, sharing):
    before, after = (Rendered(**{kept: OWN_SECRETS[kept]}) for _ in range(2))
    assert [role for role in ROLES if before.pod(role) != after.pod(role)] == sharing


def test_without_jobs_there_is_no_runner():
    assert set(Rendered(jobs={}).deployments) == {"prefect", "scheduler", "worker"}


@pytest.mark.parametrize(
    ("resources", "processes", "memory"),
    [
        ({}, 1, 4 * GIB),
        ({"requests": {"cpu": "250m"}, "limits": {"memory": "1536Mi"}}, 1, 1.5 * GIB),
        ({"requests": {"cpu": 3}, "limits": {"memory": "12G"}}, 3, 12e9),
        ({"requests": {"cpu": 2.5}, "limits": {"memory": "2.5Gi"}}, 2, 2.5 * GIB),
        ({"limits": {"cpu": "7000m", "memory": "1Ti"}}, 7, 1024 * GIB),
        ({"requests": None}, 1, 4 * GIB),
    ],
)
def test_worker_processes_memory_and_scratch_follow_the_resources(resources, processes, memory):
    chart = Rendered(worker={"resources": resources})
    assert chart.option("worker", "--nworkers") == str(processes)
    assert chart.option("worker", "--nthreads") == "1"
    assert int(chart.option("worker", "--memory-limit")) == pytest.approx(0.9 * memory / processes)
    assert int(chart.env("worker")["MICEFLEET_SCRATCH_BYTES"]) == pytest.approx(0.9 * 20 * GIB / processes)


def test_workers_can_be_scaled_to_nothing():
    assert Rendered(worker={"replicas": 0}).deployments["worker"]["spec"]["replicas"] == 0


def test_with_the_autoscaler_a_run_plans_for_all_its_workers():
    chart = Rendered(autoscaler={"enabled": True}, worker={"replicas": 8})
    assert chart.env("runner")["MICEFLEET_EXPECTED_WORKERS"] == "8"
    assert "MICEFLEET_EXPECTED_WORKERS" not in Rendered().env("runner")


def test_only_the_autoscaler_has_a_token_and_it_has_no_other_credential():
    chart = Rendered(autoscaler={"enabled": True}, existingSecrets=["lake"])
    assert [
        role for role in chart.deployments if chart.pod(role)["spec"]["automountServiceAccountToken"]
    ] == ["autoscaler"]
    assert "secret" not in str(chart.pod("autoscaler")).replace("/run/secrets/", "").lower()
    labels = chart.pod("autoscaler")["metadata"]["labels"]
    assert reaches(chart, labels, "scheduler", 8787)
    assert not reaches(chart, labels, "scheduler", 8786)


def test_a_roles_values_go_over_those_of_all_roles():
    secret, setting = ({kind: {"name": "site", "key": "a"}} for kind in ("secretKeyRef", "configMapKeyRef"))
    spread = {"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule"}
    chart = Rendered(
        allRoles={
            "env": {"A": secret, "B": "all"},
            "tolerations": [{"key": "team"}],
            "topologySpreadConstraints": [spread],
        },
        env={"B": "data"},
        worker={"env": {"A": setting, "B": ""}, "tolerations": [{"key": "spot"}]},
        prefect={"server": {"existingSecrets": ["own"]}},
    )
    assert {role: (chart.env(role)["A"], chart.env(role)["B"]) for role in ROLES} == {
        "prefect": (secret, "all"),
        "runner": (secret, "data"),
        "scheduler": (secret, "all"),
        "worker": (setting, ""),
    }
    assert [role for role in ROLES if "envFrom" in chart.container(role)] == ["prefect"]
    for role in ROLES:
        pod = chart.pod(role)["spec"]
        assert [each["key"] for each in pod["tolerations"]] == ["team", "spot"][: 1 + (role == "worker")]
        selector = chart.deployments[role]["spec"]["selector"]
        assert pod["topologySpreadConstraints"] == [spread | {"labelSelector": selector}]


def test_common_labels_annotations_and_names_reach_every_object_and_pod():
    chart = Rendered(
        fullnameOverride="fill",
        nameOverride="imputer",
        commonLabels={"team": "data"},
        commonAnnotations={"owner": "ana"},
        autoscaler={"enabled": True},
        metrics={"podMonitor": {"enabled": True}},
        extraObjects=[{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "fill-{{ odd }}"}}],
    )
    for found in [*chart.objects, *map(chart.pod, chart.deployments)]:
        labels, annotations = found["metadata"]["labels"], found["metadata"]["annotations"]
        assert (labels["team"], labels["app.kubernetes.io/name"], annotations["owner"]) == (
            "data",
            "imputer",
            "ana",
        )
    assert "nightly-" not in chart.text
    assert set(chart.of_kind("ConfigMap")) == {"fill-jobs", "fill-{{ odd }}"}
    assert (
        chart.of_kind("PersistentVolumeClaim")["fill-prefect"]["metadata"]["annotations"][
            "helm.sh/resource-policy"
        ]
        == "keep"
    )
    assert "nightly-imputer-worker" in Rendered(nameOverride="imputer").of_kind("Deployment")


def test_only_pods_that_handle_data_get_credentials():
    chart = Rendered(
        env={"AWS_REGION": "eu-west-1", "OMP_NUM_THREADS": "2"},
        existingSecrets=["lake"],
        serviceAccount={"name": "imputer", "annotations": {"role": "arn:1"}},
        volumes=[{"name": "shared", "persistentVolumeClaim": {"claimName": "nfs"}}],
        volumeMounts=[{"name": "shared", "mountPath": "/data"}],
    )
    assert chart.of_kind("ServiceAccount")["imputer"]["metadata"]["annotations"] == {"role": "arn:1"}
    for role in ROLES:
        container, pod = chart.container(role), chart.pod(role)["spec"]
        given = {
            chart.env(role).get("AWS_REGION") == "eu-west-1",
            chart.env(role)["OMP_NUM_THREADS"] == "2",
            container.get("envFrom") == [{"secretRef": {"name": "lake"}}],
            pod.get("serviceAccountName") == "imputer",
            "shared" in [volume["name"] for volume in pod["volumes"]],
            "/data" in [mount["mountPath"] for mount in container["volumeMounts"]],
        }
        assert given == {role in ("runner", "worker")}


def test_placement_and_scratch_are_set_by_role():
    placement = {"nodeSelector": {"pool": "big"}, "tolerations": [{"key": "spot", "operator": "Exists"}]}
    chart = Rendered(worker=placement | {"scratch": {"size": "1Ti", "storageClass": "nvme"}})
    worker = chart.pod("worker")["spec"]
    assert placement.items() <= worker.items()
    claim = worker["volumes"][0]["ephemeral"]["volumeClaimTemplate"]["spec"]
    assert (claim["storageClassName"], claim["resources"]) == ("nvme", {"requests": {"storage": "1Ti"}})
    assert "nodeSelector" not in chart.pod("runner")["spec"]


def test_an_external_prefect_replaces_the_bundled_one():
    chart = Rendered(prefect={"externalUrl": "https://prefect.example/api", "existingSecret": "login"})
    assert not [found for found in chart.objects if found["metadata"]["name"].endswith("prefect")]
    for role in ("runner", "worker"):
        assert chart.env(role)["PREFECT_API_URL"] == "https://prefect.example/api"
        assert chart.container(role)["envFrom"] == [{"secretRef": {"name": "login"}}]


def test_existing_secrets_and_claims_are_used_and_none_is_made():
    chart = Rendered(
        prefect={"existingSecret": "login", "server": {"persistence": {"existingClaim": "history"}}},
        tls={"enabled": True, "existingSecret": "certificate"},
    )
    assert not chart.of_kind("Secret") | chart.of_kind("PersistentVolumeClaim")
    assert chart.env("prefect")["PREFECT_SERVER_API_AUTH_STRING"]["secretKeyRef"]["name"] == "login"
    assert chart.pod("prefect")["spec"]["volumes"][1]["persistentVolumeClaim"] == {"claimName": "history"}
    assert {"name": "tls", "secret": {"secretName": "certificate"}} in chart.pod("worker")["spec"]["volumes"]


def reaches(chart, source, role, port, namespace=None):
    """Whether the policies admit a pod with these labels; by default, from the release's namespace."""
    target = chart.pod(role)["metadata"]["labels"]
    policies = [policy["spec"] for policy in chart.of_kind("NetworkPolicy").values()]
    policies = [policy for policy in policies if selects(policy["podSelector"], target)]

    def admits(peer):
        if "namespaceSelector" in peer:
            placed = selects(peer["namespaceSelector"], {"kubernetes.io/metadata.name": namespace})
        else:
            placed = namespace is None
        return placed and selects(peer.get("podSelector", {}), source)

    return not policies or any(
        (not rule.get("from") or any(map(admits, rule["from"])))
        and (not rule.get("ports") or {"port": port} in rule["ports"])
        for policy in policies
        for rule in policy.get("ingress", [])
    )


def test_by_default_only_the_release_reaches_its_ports():
    chart = Rendered()
    ports = {"scheduler": 8786, "worker": 40_000, "prefect": 4200}
    other_release = Rendered(release="other").pod("worker")["metadata"]["labels"]
    for role, port in ports.items():
        for source in ("runner", "worker"):
            assert reaches(chart, chart.pod(source)["metadata"]["labels"], role, port)
        assert not reaches(chart, other_release, role, port)
        assert not reaches(chart, {}, role, port, namespace="monitoring")
    assert reaches(chart, chart.pod("scheduler")["metadata"]["labels"], "worker", 40_000)
    assert not reaches(chart, {}, "runner", 8080)
    assert reaches(Rendered(networkPolicy={"enabled": False}), {}, "scheduler", 8786)


def test_peers_are_admitted_to_metrics_and_prefect_only_when_named():
    assert reaches(Rendered(), {}, "worker", 8787, namespace="monitoring")
    assert reaches(Rendered(), {}, "runner", 8080, namespace="monitoring")
    ingress = {"app": "ingress"}
    chart = Rendered(
        networkPolicy={"metricsFrom": [], "prefectFrom": [{"podSelector": {"matchLabels": ingress}}]}
    )
    assert not reaches(chart, {}, "worker", 8787, namespace="monitoring")
    assert not reaches(chart, {}, "runner", 8080, namespace="monitoring")
    assert reaches(chart, ingress, "prefect", 4200)
    assert not reaches(chart, ingress, "scheduler", 8786)


def test_prometheus_is_pointed_at_the_runner_and_the_dask_pods():
    chart = Rendered(metrics={"podMonitor": {"enabled": True}})
    selector = chart.of_kind("PodMonitor")["nightly-micefleet"]["spec"]["selector"]
    for role in ROLES:
        pod = chart.pod(role)["metadata"]
        port = str(chart.container(role)["ports"][0]["containerPort"])
        annotated = pod.get("annotations", {}).get("prometheus.io/port") == port
        assert annotated == selects(selector, pod["labels"]) == (role != "prefect")


@pytest.mark.parametrize("release", ["micefleet", "2027", "a.b", "x" * 53])
def test_any_release_name_gives_valid_service_names(release):
    services = Rendered(release=release).of_kind("Service")
    assert len(services) == 2
    assert all(re.fullmatch(r"[a-z][a-z0-9-]{0,62}", name) for name in services)


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("workers.replicas=3", "workers"),
        ("worker.replica=3", "replica"),
        ("worker.replicas=-1", "/worker/replicas"),
        ("scheduler.replicas=2", "replicas"),
        ("worker.resources.limit.memory=8Gi", "limit"),
        ("worker.resources.limits.memory=8GB", "/worker/resources/limits/memory"),
        ("worker.resources.limits.memory=4000m", "/worker/resources/limits/memory"),
        ("worker.resources.limits.memory=null", "memory"),
        ("worker.resources.requests.cpu=8", "worker.resources.limits.memory is 4Gi"),
        ("worker.tolerations[0].keys=spot", "keys"),
        ("prefect.server.persistence.class=fast", "class"),
        ("prefect.externalUrl=prefect:4200", "/prefect/externalUrl"),
        ("prefect.externalUrl=https://user:password@prefect.example/api", "/prefect/externalUrl"),
        ("networkPolicy.enable=false", "enable"),
        ("networkPolicy.metricsFrom[0].namespaceSelector.name=monitoring", "name"),
        ("tls.existingSecret=certificate,tls.enabled=false", "tls.enabled"),
        ("scheduler.externalAddress=dask:8786", "/scheduler/externalAddress"),
        ("scheduler.externalAddress=tls://dask:8786", "tls.existingSecret"),
        ("scheduler.externalAddress=tcp://dask:8786,tls.existingSecret=own", "must begin with tls://"),
        ("scheduler.externalAddress=tcp://dask:8786,tls.enabled=false,autoscaler.enabled=true", "no workers"),
        ("autoscaler.enabled=true,worker.replicas=0", "worker.replicas"),
        ("autoscaler.idleMinutes=0", "/autoscaler/idleMinutes"),
        (
            "prefect.server.postgres.host=postgresql://user:password@db/prefect",
            "/prefect/server/postgres/host",
        ),
        ("runner.env.A.secretKeyRef.name=lake", "key"),
        ("allRoles.resources.limits.memory=1Gi", "resources"),
        ("fullnameOverride=Imputer", "/fullnameOverride"),
        ("serviceAccount.create=false", "serviceAccount.name"),
        ("image.tag=latest", "/image/tag"),
        ("image.repository=micefleet:0.1.0", "/image/repository"),
        ("podSecurityContext.runAsUser=0", "/podSecurityContext/runAsUser"),
        ("jobs.visits=job.yaml", "/jobs/visits"),
        ("jobs.survey.input=s3://lake/survey", "output"),
        ("jobs.a/b=m: 5", "a/b"),
    ],
)
def test_a_mistake_in_the_values_is_refused_by_name(setting, named):
    with pytest.raises(Refused, match=re.escape(named)):
        Rendered("--set", setting)
