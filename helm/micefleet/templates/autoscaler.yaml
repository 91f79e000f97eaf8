{{- /* In brackets, since `helm upgrade --reuse-values` leaves out the defaults that an older chart lacked. */ -}}
{{- if (.Values.autoscaler).enabled -}}
{{- if .Values.scheduler.externalAddress -}}
{{- fail "With scheduler.externalAddress the chart runs no workers to scale; set autoscaler.enabled=false." -}}
{{- else if not .Values.worker.replicas -}}
{{- fail "worker.replicas is the number of workers that the autoscaler starts for a run; set it to 1 or more." -}}
{{- end -}}
{{- $name := include "micefleet.fullname" . -}}
{{- $metadata := include "micefleet.metadata" (list . "autoscaler") -}}
{{- $own := (fromYaml $metadata).name -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{- nindent 2 $metadata }}
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- nindent 2 $metadata }}
rules:
  - apiGroups: [apps]
    resources: [deployments/scale]
    resourceNames: [{{ $name }}-worker]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- nindent 2 $metadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $own }}}
subjects:
  - {kind: ServiceAccount, name: {{ $own }}, namespace: {{ quote .Release.Namespace }}}
---
{{ include "micefleet.deployment" (dict "root" . "role" "autoscaler" "values" .Values.autoscaler
    "args" (list "python" "-m" "micefleet.orchestration.autoscaler"
        "--metrics" (printf "http://%s-scheduler:8787/metrics" $name) "--account" "/var/run/secrets/kubernetes.io/serviceaccount"
        "--deployment" (printf "%s-worker" $name) "--replicas" (int .Values.worker.replicas | toString)
        "--idle-minutes" (toString .Values.autoscaler.idleMinutes))
    "env" (merge (dict "MICEFLEET_LOG_FORMAT" .Values.logFormat) (include "micefleet.env.everyRole" . | fromYaml))
    "apiAccount" $own) }}
{{- end }}
