{{- define "micefleet.name" -}}
{{- .Values.nameOverride | default "micefleet" -}}
{{- end }}

{{/* Short enough for a Service's name to fit 63 characters. */}}
{{- define "micefleet.fullname" -}}
{{- $chart := include "micefleet.name" . -}}
{{- $name := .Release.Name | replace "." "-" -}}
{{- if not (regexMatch "^[a-z]" $name) -}}
{{- $name = printf "%s-%s" $chart $name -}}
{{- else if not (contains $chart $name) -}}
{{- $name = printf "%s-%s" $name $chart -}}
{{- end -}}
{{- if gt (len $name) 53 -}}
{{- $name = printf "%s-%s" (trunc 44 $name) (sha256sum .Release.Name | trunc 8) -}}
{{- end -}}
{{- .Values.fullnameOverride | default $name -}}
{{- end }}

{{- define "micefleet.releaseSelector" -}}
app.kubernetes.io/name: {{ include "micefleet.name" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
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

{{/* Takes (list $ SUFFIX), and may take a third item: metadata of the object's own, such as another name. */}}
{{- define "micefleet.metadata" -}}
{{- $root := first . -}}
{{- $labels := include "micefleet.releaseSelector" $root | fromYaml
    | merge (dict "app.kubernetes.io/version" $root.Chart.AppVersion "app.kubernetes.io/managed-by" $root.Release.Service) -}}
{{- $own := append . dict | rest | rest | first | deepCopy -}}
{{- $name := printf "%s-%s" (include "micefleet.fullname" $root) (index . 1) | trimSuffix "-" | trunc 63 -}}
{{- merge (dict "labels" $labels) $own (include "micefleet.common" $root | fromYaml) (dict "name" $name "namespace" $root.Release.Namespace) | toYaml -}}
{{- end }}

{{- define "micefleet.common" -}}
{{- with .Values.commonLabels }}
labels: {{ toJson . }}
{{- end }}
{{- with .Values.commonAnnotations }}
annotations: {{ toJson . }}
{{- end }}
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
{{- else if and .Values.tls.enabled .Values.scheduler.externalAddress (not .Values.tls.existingSecret) -}}
{{- fail "Your own scheduler would not trust a certificate that the chart makes; name one that it does in tls.existingSecret, or set tls.enabled=false." -}}
{{- else if .Values.tls.enabled -}}
{{- .Values.tls.existingSecret | default (printf "%s-tls" (include "micefleet.fullname" .)) -}}
{{- end -}}
{{- end }}

{{- define "micefleet.daskProtocol" -}}
{{- ternary "tls" "tcp" .Values.tls.enabled -}}
{{- end }}

{{- define "micefleet.schedulerAddress" -}}
{{- $protocol := printf "%s://" (include "micefleet.daskProtocol" .) -}}
{{- $address := .Values.scheduler.externalAddress | default (printf "%s%s-scheduler:8786" $protocol (include "micefleet.fullname" .)) -}}
{{- if not (hasPrefix $protocol $address) -}}
{{- fail (printf "tls.enabled is %v, so scheduler.externalAddress must begin with %s; change one of the two." .Values.tls.enabled $protocol) -}}
{{- end -}}
{{- $address -}}
{{- end }}
