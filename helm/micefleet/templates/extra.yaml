{{- range .Values.extraObjects }}
---
{{ set (deepCopy .) "metadata" (include "micefleet.metadata" (list $ "" .metadata) | fromYaml) | toYaml }}
{{- end }}
