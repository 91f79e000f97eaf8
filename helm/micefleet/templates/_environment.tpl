{{/* Each of these is a mapping from a variable's name to its text, or to its valueFrom. */}}

{{- define "micefleet.env.everyRole" -}}
POD_IP: {fieldRef: {fieldPath: status.podIP}}
HOME: /tmp
TMPDIR: /tmp
PREFECT_HOME: /tmp/prefect
DO_NOT_TRACK: "1"
PREFECT_SERVER_ANALYTICS_ENABLED: "false"
PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY: "false"
PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS: "false"
{{- /* Left alone, these libraries start a thread for each of the node's cores and trip the CPU limit. */}}
OMP_NUM_THREADS: "1"
OPENBLAS_NUM_THREADS: "1"
MKL_NUM_THREADS: "1"
NUMBA_NUM_THREADS: "1"
{{- end }}

{{- define "micefleet.env.dask" -}}
{{ include "micefleet.env.everyRole" . }}
{{- if .Values.tls.enabled }}
DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION: "True"
DASK_DISTRIBUTED__COMM__TLS__CA_FILE: /etc/micefleet/tls/ca.crt
{{- range list "SCHEDULER" "WORKER" "CLIENT" }}
DASK_DISTRIBUTED__COMM__TLS__{{ . }}__CERT: /etc/micefleet/tls/tls.crt
DASK_DISTRIBUTED__COMM__TLS__{{ . }}__KEY: /etc/micefleet/tls/tls.key
{{- end }}
{{- range list "SCHEDULER" "NANNY" "WORKER" }}
DASK_DISTRIBUTED__{{ . }}__PRELOAD: "['micefleet.tls']"
{{- end }}
{{- end }}
{{- end }}

{{/* For the runner and the workers, which both run Prefect tasks. */}}
{{- define "micefleet.env.flows" -}}
{{- $name := include "micefleet.fullname" . -}}
{{ include "micefleet.env.dask" . }}
MICEFLEET_LOG_FORMAT: {{ .Values.logFormat }}
DASK_SCHEDULER_ADDRESS: {{ include "micefleet.schedulerAddress" . | quote }}
{{- if (.Values.autoscaler).enabled }}
MICEFLEET_EXPECTED_WORKERS: {{ quote .Values.worker.replicas }}
{{- end }}
{{- with .Values.prefect.uiUrl }}
PREFECT_UI_URL: {{ quote . }}
{{- end }}
{{- if .Values.prefect.externalUrl }}
PREFECT_API_URL: {{ quote .Values.prefect.externalUrl }}
{{- else }}
{{- /* Workers learn this address from the flow, and those of an outside scheduler are in another namespace. */}}
PREFECT_API_URL: http://{{ $name }}-prefect{{ if .Values.scheduler.externalAddress }}.{{ .Release.Namespace }}.svc{{ end }}:4200/api
PREFECT_API_AUTH_STRING: {{ include "micefleet.env.prefectPassword" . }}
{{- end }}
{{- end }}

{{- define "micefleet.env.prefectPassword" -}}
{secretKeyRef: {name: {{ include "micefleet.prefectSecret" . | quote }}, key: PREFECT_API_AUTH_STRING}}
{{- end }}
