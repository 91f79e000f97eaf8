{{- if not (or .Values.prefect.externalUrl .Values.prefect.existingSecret) }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "micefleet.prefectSecret" .)).data }}
apiVersion: v1
kind: Secret
metadata: {{- include "micefleet.metadata" (list . "prefect") | nindent 2 }}
data: {{ $kept | default (dict "PREFECT_API_AUTH_STRING" (printf "admin:%s" (randAlphaNum 32) | b64enc)) | toJson }}
{{- end }}
{{- if and .Values.tls.enabled (not .Values.tls.existingSecret) }}
{{- $data := (lookup "v1" "Secret" .Release.Namespace (include "micefleet.tlsSecret" .)).data }}
{{- if not $data }}
  {{- $ca := genCA "micefleet CA" 3650 }}
  {{- $cert := genSignedCert "micefleet" nil nil 3650 $ca }}
  {{- $data = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $cert.Cert) "tls.key" (b64enc $cert.Key) }}
{{- end }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata: {{- include "micefleet.metadata" (list . "tls") | nindent 2 }}
data: {{ toJson $data }}
{{- end }}
