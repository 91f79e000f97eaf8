{{/* Short enough for the longest suffix to fit a Service's 63 characters. */}}
{{- define "micefleet.fullname" -}}
{{- $name := .Release.Name | replace "." "-" -}}
{{- if not (regexMatch "^[a-z]" $name) -}}
{{- $name = printf "micefleet-%s" $name -}}
{{- else if not (contains "micefleet" $name) -}}
{{- $name = printf "%s-micefleet" $name -}}
{{- end -}}
{{- if gt (len $name) 53 -}}
{{- $name = printf "%s-%s" (trunc 44 $name) (sha256sum .Release.Name | trunc 8) -}}
{{- end -}}
{{- $name -}}
{{- end }}

{{- define "micefleet.releaseSelector" -}}
app.kubernetes.io/name: micefleet
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "micefleet.labels" -}}
{{ include "micefleet.releaseSelector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes (list $ ROLE). */}}
{{- define "micefleet.selector" -}}
{{ include "micefleet.releaseSelector" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* A label selector for several roles. Takes (list $ ROLE...). */}}
{{- define "micefleet.anyOf" -}}
matchLabels: {{- include "micefleet.releaseSelector" (first .) | nindent 2 }}
matchExpressions:
  - {key: app.kubernetes.io/component, operator: In, values: {{ rest . | toJson }}}
{{- end }}

{{/* Takes (list $ SUFFIX). */}}
{{- define "micefleet.metadata" -}}
name: {{ include "micefleet.fullname" (first .) }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels: {{- include "micefleet.labels" (first .) | nindent 2 }}
{{- end }}

{{- define "micefleet.serviceAccountName" -}}
{{- if and (not .Values.serviceAccount.create) (not .Values.serviceAccount.name) -}}
{{- fail "serviceAccount.create is false, so give the account to use in serviceAccount.name." -}}
{{- end -}}
{{- .Values.serviceAccount.name | default (include "micefleet.fullname" .) -}}
{{- end }}

{{- define "micefleet.prefectSecret" -}}
{{- .Values.prefect.existingSecret | default (printf "%s-prefect" (include "micefleet.fullname" .)) -}}
{{- end }}

{{- define "micefleet.tlsSecret" -}}
{{- if and .Values.tls.existingSecret (not .Values.tls.enabled) -}}
{{- fail "tls.existingSecret is set but tls.enabled is false; set tls.enabled=true or remove the Secret's name." -}}
{{- else if .Values.tls.enabled -}}
{{- .Values.tls.existingSecret | default (printf "%s-tls" (include "micefleet.fullname" .)) -}}
{{- end -}}
{{- end }}

{{- define "micefleet.daskProtocol" -}}
{{- ternary "tls" "tcp" .Values.tls.enabled -}}
{{- end }}
