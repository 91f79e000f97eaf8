{{- if .Values.serviceAccount.create }}
{{- $own := dict "name" (include "micefleet.serviceAccountName" .) "annotations" (.Values.serviceAccount.annotations | default dict) }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "micefleet.metadata" (list . "" $own) | nindent 2 }}
automountServiceAccountToken: false
{{- end }}
