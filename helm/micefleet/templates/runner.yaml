{{- if .Values.jobs -}}
{{- $files := dict -}}
{{- $args := list "micefleet" "serve" -}}
{{- range $name, $job := .Values.jobs -}}
  {{- if kindIs "map" $job -}}
    {{- $job = toYaml $job -}}
    {{- if regexMatch `(?m)- (true|false)$|"(true|false)":` $job -}}
      {{- fail (printf "jobs.%s has true or false as a name or in a list, which is how Helm reads an unquoted y, n, yes, no, on or off; quote the word, or give the job as text with --set-file jobs.%s=FILE." $name $name) -}}
    {{- end -}}
  {{- end -}}
  {{- $_ := set $files (printf "%s.yaml" $name) $job -}}
  {{- $args = append $args (printf "/etc/micefleet/jobs/%s.yaml" $name) -}}
{{- end -}}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "micefleet.metadata" (list . "jobs") | nindent 2 }}
data: {{- toYaml $files | nindent 2 }}
---
{{ include "micefleet.deployment" (dict "root" . "role" "runner" "values" .Values.runner
    "args" (concat $args (list "--health-host" "" "--health-port" "8080"))
    "env" (include "micefleet.env.flows" . | fromYaml)
    "httpPort" 8080 "health" "/health" "handlesData" true "usesDask" true "usesPrefect" true "servesMetrics" true
    "annotations" (dict "checksum/jobs" (toJson $files | sha256sum))
    "volumes" (list (dict "name" "jobs" "configMap" (dict "name" (printf "%s-jobs" (include "micefleet.fullname" .)))))
    "volumeMounts" (list (dict "name" "jobs" "mountPath" "/etc/micefleet/jobs" "readOnly" true))) }}
{{- end }}
