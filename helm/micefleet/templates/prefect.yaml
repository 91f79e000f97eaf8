{{- define "micefleet.env.prefectServer" -}}
PREFECT_HOME: /var/lib/prefect
PREFECT_SERVER_API_AUTH_STRING: {{ include "micefleet.env.prefectPassword" . }}
{{- /* With leases in memory, a restart of the server crashes the running flow. */}}
PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE: prefect.server.concurrency.lease_storage.filesystem
PREFECT_SERVER_UI_API_URL: {{ quote .Values.prefect.server.uiApiUrl }}
PREFECT_SERVER_UI_STATIC_DIRECTORY: /tmp/ui
PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT: "false"
{{- end }}

{{- if not .Values.prefect.externalUrl -}}
{{- $server := .Values.prefect.server -}}
{{- $claim := $server.persistence.existingClaim | default (printf "%s-prefect" (include "micefleet.fullname" .)) -}}
{{- /* `kubectl port-forward` connects to the pod's loopback address, so POD_IP will not do as the host. */ -}}
{{ include "micefleet.deployment" (dict "root" . "role" "prefect" "values" $server
    "args" (list "prefect" "server" "start" "--host" "0.0.0.0" "--port" "4200")
    "env" (merge (include "micefleet.env.prefectServer" . | fromYaml) (include "micefleet.env.everyRole" . | fromYaml))
    "httpPort" 4200 "health" "/api/health"
    "volumes" (list (dict "name" "history" "persistentVolumeClaim" (dict "claimName" $claim)))
    "volumeMounts" (list (dict "name" "history" "mountPath" "/var/lib/prefect"))) }}
---
{{ include "micefleet.service" (list . "prefect" 4200) }}
{{- if not $server.persistence.existingClaim }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {{- include "micefleet.metadata" (list . "prefect") | nindent 2 }}
  annotations: {helm.sh/resource-policy: keep}
spec: {{- include "micefleet.claimSpec" $server.persistence | nindent 2 }}
{{- end }}
{{- end }}
