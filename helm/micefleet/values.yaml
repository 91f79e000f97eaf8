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

# Set these at the first install only: they rename every object, Prefect's claim too.
nameOverride: ""
fullnameOverride: ""
# For every object and pod.
commonLabels: {}
commonAnnotations: {}

# The next five keys apply to the runner and the workers, which are the pods that read and write data.

# Environment variables. Each is text, or what Kubernetes takes as valueFrom:
#   AWS_REGION: eu-west-1
#   PGPASSWORD: {secretKeyRef: {name: warehouse, key: password}}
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

# For the pods of every role: worker, autoscaler, scheduler, runner and prefect.server. Each role takes the
# same keys; its lists add to these, and its mappings override these key by key.
#   env, existingSecrets, volumes, volumeMounts                 as above
#   podLabels, podAnnotations
#   nodeSelector, tolerations, affinity, priorityClassName      as in a pod's spec
#   runtimeClassName, dnsConfig, hostAliases, initContainers    likewise
#   topologySpreadConstraints                                   labelSelector defaults to the role's pods
#   sidecars                                                    further containers
allRoles: {}

# Each role also has resources and scratch. The scratch volume is the only place a pod can write: an
# emptyDir, or with a storageClass a disk that lives as long as the pod.

worker:
  # With the autoscaler, the number during a run.
  replicas: 2
  # A pod runs one single-threaded process for each whole CPU (the limit, or else the request).
  # The processes share 90% of the memory limit, which must allow 1Gi for each.
  resources:
    requests: {cpu: 1}
    limits: {memory: 4Gi}
  # Holds the blocks that do not fit in half of the memory. The processes share 90% of it.
  scratch: {size: 20Gi, storageClass: ""}

# Starts the workers when a run connects to the scheduler, and removes them all between runs.
autoscaler:
  enabled: false
  idleMinutes: 10
  resources:
    requests: {cpu: 10m}
    limits: {memory: 128Mi}
  scratch: {size: 1Gi, storageClass: ""}

scheduler:
  # Your own Dask scheduler, such as tls://dask.compute.svc:8786. The chart then runs no scheduler or workers.
  externalAddress: ""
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
    # With a host, the run history is kept in this PostgreSQL database, and no claim is needed.
    postgres:
      host: ""
      port: 5432
      database: prefect
      user: prefect
      # A Secret that holds the password, and its key.
      existingSecret: ""
      passwordKey: password
      # As in libpq. For verify-ca and verify-full, mount the CA and name it in env.PGSSLROOTCERT.
      sslMode: require
    # Otherwise this holds the run history. The claim outlives `helm uninstall`.
    persistence: {size: 8Gi, storageClass: "", existingClaim: ""}
    resources:
      requests: {cpu: 500m}
      limits: {memory: 2Gi}
    scratch: {size: 1Gi, storageClass: ""}

# Dask's ports run code for anyone who reaches them. The policy admits only this release's own pods,
# provided that the cluster's network plugin enforces NetworkPolicy.
networkPolicy:
  enabled: true
  # NetworkPolicy peers that may also reach the metrics of the runner and of Dask.
  metricsFrom:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
  # NetworkPolicy peers that may also reach the bundled Prefect server, such as an ingress controller.
  prefectFrom: []

# Mutual TLS on every Dask connection.
tls:
  enabled: true
  # A Secret with ca.crt, tls.crt and tls.key, from a CA that signs nothing else.
  # If empty, the chart makes one for ten years and keeps it across upgrades.
  # Argo CD and `helm template` cannot keep it, so give them this Secret and prefect.existingSecret.
  existingSecret: ""

metrics:
  # Put prometheus.io annotations on the runner, the scheduler and the workers.
  annotations: true
  # For the Prometheus Operator.
  podMonitor: {enabled: false, labels: {}}

logFormat: json

# Further manifests, such as an Ingress or an ExternalSecret. They get the common labels and annotations.
extraObjects: []

# Set runAsUser, runAsGroup and fsGroup to null where the platform assigns them, as OpenShift does.
podSecurityContext:
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
