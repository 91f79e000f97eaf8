{{/*
The data of each Secret that the chart makes, by suffix, as JSON. One that is in the cluster is kept.
The answer is remembered, since it is random and several templates ask.
*/}}
{{- define "micefleet.madeSecrets" -}}
{{- if not (hasKey .Values "_madeSecrets") -}}
  {{- $made := dict -}}
  {{- if not (or .Values.prefect.externalUrl .Values.prefect.existingSecret) -}}
    {{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "micefleet.prefectSecret" .)).data -}}
    {{- $_ := set $made "prefect" ($kept | default (dict "PREFECT_API_AUTH_STRING" (printf "admin:%s" (randAlphaNum 32) | b64enc))) -}}
  {{- end -}}
  {{- if and .Values.tls.enabled (not .Values.tls.existingSecret) -}}
    {{- $data := (lookup "v1" "Secret" .Release.Namespace (include "micefleet.tlsSecret" .)).data -}}
    {{- if not $data -}}
      {{- $ca := genCAWithKey "micefleet CA" 3650 (genPrivateKey "ecdsa") -}}
      {{- $cert := genSignedCertWithKey "micefleet" nil nil 3650 $ca (genPrivateKey "ecdsa") -}}
      {{- $data = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $cert.Cert) "tls.key" (b64enc $cert.Key) -}}
    {{- end -}}
    {{- $_ := set $made "tls" $data -}}
  {{- end -}}
  {{- $_ := set .Values "_madeSecrets" $made -}}
{{- end -}}
{{- toJson .Values._madeSecrets -}}
{{- end }}
