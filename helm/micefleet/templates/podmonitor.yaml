{{- if .Values.metrics.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "micefleet.fullname" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- merge (include "micefleet.labels" . | fromYaml) .Values.metrics.podMonitor.labels | toYaml | nindent 4 }}
spec:
  selector: {{- include "micefleet.anyOf" (list . "scheduler" "worker") | nindent 4 }}
  podMetricsEndpoints:
    - {port: http, path: /metrics}
{{- end }}
