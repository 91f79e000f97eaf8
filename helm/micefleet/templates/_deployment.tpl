{{/*
The Deployment of one role, from a dict:
  root, role, values   the chart's context, the role's name and its section of the values
  args, env            the command and its environment
  httpPort, health     where the probes go
  handlesData          whether the pod gets the user's identity, Secrets, environment and volumes
  usesDask             whether it gets the TLS certificate
  servesMetrics        whether httpPort serves /metrics
  annotations, volumes, volumeMounts   optional, for the pod
*/}}
{{- define "micefleet.deployment" -}}
{{- $top := .root.Values -}}
{{- $env := .env -}}
{{- $volumes := .volumes | default list -}}
{{- $mounts := append (.volumeMounts | default list) (dict "name" "scratch" "mountPath" "/tmp") -}}
{{- $secrets := list -}}
{{- if .handlesData -}}
  {{- $env = mergeOverwrite $env $top.env -}}
  {{- $volumes = concat $volumes $top.volumes -}}
  {{- $mounts = concat $mounts $top.volumeMounts -}}
  {{- $secrets = $top.existingSecrets -}}
  {{- if and $top.prefect.externalUrl $top.prefect.existingSecret -}}
    {{- $secrets = append $secrets $top.prefect.existingSecret -}}
  {{- end -}}
{{- end -}}
{{- $tlsSecret := include "micefleet.tlsSecret" .root -}}
{{- if and .usesDask $tlsSecret -}}
  {{- $volumes = append $volumes (dict "name" "tls" "secret" (dict "secretName" $tlsSecret)) -}}
  {{- $mounts = append $mounts (dict "name" "tls" "mountPath" "/etc/micefleet/tls" "readOnly" true) -}}
{{- end -}}
{{- $annotations := merge (.annotations | default dict) (.values.podAnnotations | default dict) -}}
{{- if and .servesMetrics $top.metrics.annotations -}}
  {{- $annotations = merge $annotations (dict "prometheus.io/scrape" "true" "prometheus.io/port" (toString .httpPort)) -}}
{{- end -}}
{{- $selector := include "micefleet.selector" (list .root .role) | fromYaml -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "micefleet.metadata" (list .root .role) | nindent 2 }}
spec:
  replicas: {{ dig "replicas" 1 .values | int }}
  {{- /* Two schedulers would split the cluster, two servers share one SQLite file, and old workers run old code. */}}
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- merge dict $selector (.values.podLabels | default dict) | toYaml | nindent 8 }}
      {{- with $annotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- if .handlesData }}
      serviceAccountName: {{ include "micefleet.serviceAccountName" .root | quote }}
      {{- end }}
      automountServiceAccountToken: false
      {{- /* A Service named dask-* or prefect-* would otherwise set variables that those programs read. */}}
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
        {{- range $key, $id := $top.podSecurityContext }}
        {{ $key }}: {{ int64 $id }}
        {{- end }}
      {{- with $top.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      {{- with pick .values "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
      containers:
        - name: {{ .role }}
          image: {{ printf "%s:%s" $top.image.repository ($top.image.tag | default .root.Chart.AppVersion) | quote }}
          imagePullPolicy: {{ $top.image.pullPolicy }}
          args: {{ toJson .args }}
          env:
            {{- range $name, $value := $env }}
            - name: {{ quote $name }}
              {{ ternary "valueFrom" "value" (kindIs "map" $value) }}: {{ toJson $value }}
            {{- end }}
          {{- with $secrets }}
          envFrom:
            {{- range . }}
            - secretRef: {name: {{ quote . }}}
            {{- end }}
          {{- end }}
          ports:
            - {name: http, containerPort: {{ .httpPort }}}
          startupProbe:
            httpGet: {path: {{ .health }}, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          {{- /* Patient, since a busy process answers late and a restart loses its work. */}}
          {{- range list "readinessProbe" "livenessProbe" }}
          {{ . }}:
            httpGet: {path: {{ $.health }}, port: http}
            periodSeconds: 20
            timeoutSeconds: 15
            failureThreshold: 9
          {{- end }}
          resources: {{- toYaml .values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts: {{- toYaml $mounts | nindent 12 }}
      volumes:
        - name: scratch
          {{- if .values.scratch.storageClass }}
          ephemeral:
            volumeClaimTemplate:
              spec: {{- include "micefleet.claimSpec" .values.scratch | nindent 16 }}
          {{- else }}
          emptyDir: {sizeLimit: {{ .values.scratch.size }}}
          {{- end }}
        {{- with $volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}

{{/* Takes values with a size and a storageClass. */}}
{{- define "micefleet.claimSpec" -}}
accessModes: [ReadWriteOnce]
{{- with .storageClass }}
storageClassName: {{ quote . }}
{{- end }}
resources:
  requests: {storage: {{ .size }}}
{{- end }}

{{/* Takes (list $ ROLE PORT). */}}
{{- define "micefleet.service" -}}
apiVersion: v1
kind: Service
metadata: {{- include "micefleet.metadata" (initial .) | nindent 2 }}
spec:
  selector: {{- include "micefleet.selector" (initial .) | nindent 4 }}
  ports:
    - {name: tcp, port: {{ last . }}}
{{- end }}

{{/* A Kubernetes quantity, such as 1500m or 4Gi, as a number. */}}
{{- define "micefleet.quantity" -}}
{{- $units := dict "" 1 "m" 1e-3 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 -}}
{{- $unit := regexFind "[a-zA-Z]*$" (toString .) -}}
{{- mulf (toString . | trimSuffix $unit) (get $units $unit) -}}
{{- end }}
