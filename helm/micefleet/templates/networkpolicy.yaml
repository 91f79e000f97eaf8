{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "micefleet.metadata" (list . "deny") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "micefleet.releaseSelector" . | nindent 6 }}
  policyTypes: [Ingress]
{{- with .Values.networkPolicy.metricsFrom }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "micefleet.metadata" (list $ "runner") | nindent 2 }}
spec:
  podSelector: {{- include "micefleet.anyOf" (list $ "runner") | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    - from: {{- toYaml . | nindent 8 }}
      ports: [{port: 8080}]
{{- end }}
{{- if not .Values.scheduler.externalAddress }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "micefleet.metadata" (list . "dask") | nindent 2 }}
spec:
  podSelector: {{- include "micefleet.anyOf" (list . "scheduler" "worker") | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    {{- /* Every port, since workers and their nannies pick their own. */}}
    - from:
        - podSelector: {{- include "micefleet.anyOf" (list . "scheduler" "worker" "runner") | nindent 12 }}
    - from:
        - podSelector: {{- include "micefleet.anyOf" (list . "autoscaler") | nindent 12 }}
        {{- with .Values.networkPolicy.metricsFrom }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      ports: [{port: 8787}]
{{- end }}
{{- if not .Values.prefect.externalUrl }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "micefleet.metadata" (list . "prefect") | nindent 2 }}
spec:
  podSelector: {{- include "micefleet.anyOf" (list . "prefect") | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {{- include "micefleet.anyOf" (list . "worker" "runner") | nindent 12 }}
        {{- with .Values.networkPolicy.prefectFrom }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      ports: [{port: 4200}]
{{- end }}
{{- end }}
