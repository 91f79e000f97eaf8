{{- if .Values.metrics.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "micefleet.metadata" (list . "" (pick .Values.metrics.podMonitor "labels")) | nindent 2 }}
spec:
  selector: {{- include "micefleet.anyOf" (list . "runner" "scheduler" "worker") | nindent 4 }}
  podMetricsEndpoints:
    - {port: http, path: /metrics}
{{- end }}
