{{- define "micefleet.env.prefectServer" -}}
PREFECT_HOME: /var/lib/prefect
PREFECT_SERVER_API_AUTH_STRING: {{ include "micefleet.env.prefectPassword" . }}
{{- /* With leases in memory, a restart of the server crashes the running flow. */}}
PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE: prefect.server.concurrency.lease_storage.filesystem
PREFECT_SERVER_UI_API_URL: {{ quote .Values.prefect.server.uiApiUrl }}
PREFECT_SERVER_UI_STATIC_DIRECTORY: /tmp/ui
PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT: "false"
{{- with .Values.prefect.server.postgres }}
{{- if .host }}
{{- /* In parts, so that a password needs no escaping. */}}
PREFECT_SERVER_DATABASE_DRIVER: postgresql+asyncpg
PREFECT_SERVER_DATABASE_HOST: {{ quote .host }}
PREFECT_SERVER_DATABASE_PORT: {{ quote .port }}
PREFECT_SERVER_DATABASE_NAME: {{ quote .database }}
PREFECT_SERVER_DATABASE_USER: {{ quote .user }}
PGSSLMODE: {{ quote .sslMode }}
{{- if .existingSecret }}
PREFECT_SERVER_DATABASE_PASSWORD: {secretKeyRef: {name: {{ quote .existingSecret }}, key: {{ quote .passwordKey }}}}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- if not .Values.prefect.externalUrl -}}
{{- $server := .Values.prefect.server -}}
{{- $claim := $server.persistence.existingClaim | default (printf "%s-prefect" (include "micefleet.fullname" .)) -}}
{{- $postgres := ($server.postgres).host -}}
{{- $history := ternary (dict "persistentVolumeClaim" (dict "claimName" $claim)) (dict "emptyDir" dict) (empty $postgres) -}}
{{- /* The host * is every address, IPv4 and IPv6. `kubectl port-forward` connects to loopback, so POD_IP will not do. */ -}}
{{ include "micefleet.deployment" (dict "root" . "role" "prefect" "values" $server
    "args" (list "prefect" "server" "start" "--host" "*" "--port" "4200")
    "env" (merge (include "micefleet.env.prefectServer" . | fromYaml) (include "micefleet.env.everyRole" . | fromYaml))
    "httpPort" 4200 "health" "/api/health" "usesPrefect" true
    "volumes" (list (set $history "name" "history"))
    "volumeMounts" (list (dict "name" "history" "mountPath" "/var/lib/prefect"))) }}
---
{{ include "micefleet.service" (list . "prefect" (dict "tcp" 4200)) }}
{{- if not (or $postgres $server.persistence.existingClaim) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {{- include "micefleet.metadata" (list . "prefect" (dict "annotations" (dict "helm.sh/resource-policy" "keep"))) | nindent 2 }}
spec: {{- include "micefleet.claimSpec" $server.persistence | nindent 2 }}
{{- end }}
{{- end }}
