{{- range $suffix, $data := include "micefleet.madeSecrets" . | fromJson }}
---
apiVersion: v1
kind: Secret
type: {{ ternary "kubernetes.io/tls" "Opaque" (eq $suffix "tls") }}
metadata: {{- include "micefleet.metadata" (list $ $suffix) | nindent 2 }}
data: {{ toJson $data }}
{{- end }}
