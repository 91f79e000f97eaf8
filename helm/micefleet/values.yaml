# The jobs to run on their schedules, by name. Give each as the text of its job.yaml:
#   --set-file jobs.visits=job.yaml
# A mapping works too, if words such as y, no and off are quoted in it.
jobs: {}

# Built from deploy/Dockerfile. Every role runs it.
image:
  repository: micefleet
  # Defaults to the chart's appVersion. May end in @sha256:DIGEST.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of existing Secrets.
  pullSecrets: []

# The next five keys apply to the runner and the workers, which are the pods that read and write data.

# Environment variables, such as AWS_REGION.
env: {}
# Existing Secrets whose keys become environment variables, such as AWS_SECRET_ACCESS_KEY.
existingSecrets: []
serviceAccount:
  create: true
  # Defaults to the release's full name. Required if create is false.
  name: ""
  # For cloud identity; see deploy/values/.
  annotations: {}
# Further volumes, such as a ReadWriteMany claim for jobs that name paths.
volumes: []
volumeMounts: []

# Each of the four roles takes resources, scratch, podLabels, podAnnotations, nodeSelector, tolerations,
# affinity and priorityClassName. The scratch volume is the only place a pod can write: an emptyDir, or
# with a storageClass a disk that lives as long as the pod.

worker:
  replicas: 2
  # A pod runs one single-threaded process for each whole CPU (the limit, or else the request).
  # The processes share 90% of the memory limit, which must allow 1Gi for each.
  resources:
    requests: {cpu: 1}
    limits: {memory: 4Gi}
  # Holds the blocks that do not fit in half of the memory.
  scratch: {size: 20Gi, storageClass: ""}

scheduler:
  resources:
    requests: {cpu: 500m}
    limits: {memory: 2Gi}
  scratch: {size: 1Gi, storageClass: ""}

# Runs `micefleet serve`, and a process for each flow run.
runner:
  resources:
    requests: {cpu: 500m}
    limits: {memory: 4Gi}
  scratch: {size: 10Gi, storageClass: ""}

prefect:
  # The API of your own Prefect server or of Prefect Cloud. If empty, the chart runs a server.
  externalUrl: ""
  # A Secret with the key PREFECT_API_AUTH_STRING (user:password), or PREFECT_API_KEY for Prefect Cloud.
  # If empty, the chart makes a password for its own server and keeps it across upgrades.
  existingSecret: ""
  # Where people open Prefect's UI, for links.
  uiUrl: ""
  server:
    # The UI's route to the API. The default suits port forwarding and an Ingress at the root of a host.
    uiApiUrl: /api
    # Holds the run history. The claim outlives `helm uninstall`.
    persistence: {size: 8Gi, storageClass: "", existingClaim: ""}
    resources:
      requests: {cpu: 500m}
      limits: {memory: 2Gi}
    scratch: {size: 1Gi, storageClass: ""}

# Dask's ports run code for anyone who reaches them. The policy admits only this release's own pods,
# provided that the cluster's network plugin enforces NetworkPolicy.
networkPolicy:
  enabled: true
  # NetworkPolicy peers that may also reach Dask's metrics.
  metricsFrom:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
  # NetworkPolicy peers that may also reach the bundled Prefect server, such as an ingress controller.
  prefectFrom: []

# Mutual TLS on every Dask connection.
tls:
  enabled: false
  # A Secret with ca.crt, tls.crt and tls.key, from a CA that signs nothing else.
  # If empty, the chart makes one for ten years and keeps it across upgrades.
  existingSecret: ""

metrics:
  # Put prometheus.io annotations on the scheduler and the workers.
  annotations: true
  # For the Prometheus Operator.
  podMonitor: {enabled: false, labels: {}}

logFormat: json

# Set runAsUser, runAsGroup and fsGroup to null where the platform assigns them, as OpenShift does.
podSecurityContext:
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
