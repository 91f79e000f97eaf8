{{/*
The Deployment of one role, from a dict:
  root, role, values   the chart's context, the role's name and its section of the values
  args, env            the command and its environment
  httpPort, health     where the probes go, if it has any
  handlesData          whether the pod gets the user's identity, Secrets, environment and volumes
  usesDask             whether it gets the TLS certificate
  usesPrefect          whether it has the bundled Prefect's password
  servesMetrics        whether httpPort serves /metrics
  scaled               whether the autoscaler sets its replicas
  apiAccount           the service account whose Kubernetes token it gets, if any
  annotations, volumes, volumeMounts   optional, for the pod
*/}}
{{- define "micefleet.deployment" -}}
{{- $top := .root.Values -}}

{{- /* A later layer's lists add to an earlier one's, and its mappings replace them key by key. */ -}}
{{- $layers := list (dict "env" .env "podAnnotations" .annotations "volumes" .volumes "volumeMounts" .volumeMounts) $top.allRoles -}}
{{- if .handlesData -}}
  {{- $layers = append $layers (pick $top "env" "existingSecrets" "volumes" "volumeMounts") -}}
  {{- if and $top.prefect.externalUrl $top.prefect.existingSecret -}}
    {{- $layers = append $layers (dict "existingSecrets" (list $top.prefect.existingSecret)) -}}
  {{- end -}}
{{- end -}}
{{- $tlsSecret := include "micefleet.tlsSecret" .root -}}
{{- if and .usesDask $tlsSecret -}}
  {{- $layers = append $layers (dict
      "volumes" (list (dict "name" "tls" "secret" (dict "secretName" $tlsSecret)))
      "volumeMounts" (list (dict "name" "tls" "mountPath" "/etc/micefleet/tls" "readOnly" true))) -}}
{{- end -}}
{{- if and .servesMetrics $top.metrics.annotations -}}
  {{- $layers = append $layers (dict "podAnnotations" (dict "prometheus.io/scrape" "true" "prometheus.io/port" (toString .httpPort))) -}}
{{- end -}}
{{- /* Pods that share a Secret are replaced together when the chart makes it anew, or they would shut each other out. */ -}}
{{- range $secret, $data := include "micefleet.madeSecrets" .root | fromJson -}}
  {{- if get $ (ternary "usesDask" "usesPrefect" (eq $secret "tls")) -}}
    {{- $layers = append $layers (dict "podAnnotations" (dict (printf "checksum/%s" $secret) (toJson $data | sha256sum))) -}}
  {{- end -}}
{{- end -}}
{{- $selector := include "micefleet.selector" (list .root .role) | fromYaml -}}
{{- $layers = prepend $layers (dict "podLabels" $top.commonLabels "podAnnotations" $top.commonAnnotations) -}}
{{- $pod := dict -}}
{{- range concat $layers (list .values (dict "podLabels" $selector)) | compact -}}
  {{- range $key, $value := . -}}
    {{- if kindIs "slice" $value -}}
      {{- $value = concat (get $pod $key | default list) $value -}}
    {{- else if kindIs "map" $value -}}
      {{- $both := get $pod $key | default dict -}}
      {{- range $name, $item := $value }}{{ $_ := set $both $name $item }}{{ end -}}
      {{- $value = $both -}}
    {{- end -}}
    {{- if $value }}{{ $_ := set $pod $key $value }}{{ end -}}
  {{- end -}}
{{- end -}}

apiVersion: apps/v1
kind: Deployment
metadata: {{- include "micefleet.metadata" (list .root .role) | nindent 2 }}
spec:
  {{- if not .scaled }}
  replicas: {{ dig "replicas" 1 .values | int }}
  {{- end }}
  {{- /* Two schedulers would split the cluster, two servers share one SQLite file, and old workers run old code. */}}
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- toYaml $pod.podLabels | nindent 8 }}
      {{- with $pod.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- if or .apiAccount .handlesData }}
      serviceAccountName: {{ .apiAccount | default (include "micefleet.serviceAccountName" .root) | quote }}
      {{- end }}
      automountServiceAccountToken: {{ not (empty .apiAccount) }}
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
      {{- with pick $pod "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" "dnsConfig" "hostAliases" "initContainers" }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
      {{- with $pod.topologySpreadConstraints }}
      topologySpreadConstraints:
        {{- range . }}
        - {{ set (deepCopy .) "labelSelector" (.labelSelector | default (dict "matchLabels" $selector)) | toJson }}
        {{- end }}
      {{- end }}
      containers:
        - name: {{ .role }}
          image: {{ printf "%s:%s" $top.image.repository ($top.image.tag | default .root.Chart.AppVersion) | quote }}
          imagePullPolicy: {{ $top.image.pullPolicy }}
          args: {{ toJson .args }}
          env:
            {{- range $name, $value := $pod.env }}
            - name: {{ quote $name }}
              {{ ternary "valueFrom" "value" (kindIs "map" $value) }}: {{ toJson $value }}
            {{- end }}
          {{- with $pod.existingSecrets }}
          envFrom:
            {{- range . }}
            - secretRef: {name: {{ quote . }}}
            {{- end }}
          {{- end }}
          {{- if .httpPort }}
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
          {{- end }}
          resources: {{- toYaml .values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
            {{- with $pod.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
        {{- with $pod.sidecars }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      volumes:
        - name: scratch
          {{- if .values.scratch.storageClass }}
          ephemeral:
            volumeClaimTemplate:
              metadata: {{ include "micefleet.common" .root | fromYaml | toJson }}
              spec: {{- include "micefleet.claimSpec" .values.scratch | nindent 16 }}
          {{- else }}
          emptyDir: {sizeLimit: {{ .values.scratch.size }}}
          {{- end }}
        {{- with $pod.volumes }}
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

{{/* Takes (list $ ROLE PORTS), with the ports by name. */}}
{{- define "micefleet.service" -}}
apiVersion: v1
kind: Service
metadata: {{- include "micefleet.metadata" (initial .) | nindent 2 }}
spec:
  selector: {{- include "micefleet.selector" (initial .) | nindent 4 }}
  ports:
    {{- range $name, $port := last . }}
    - {name: {{ $name }}, port: {{ $port }}}
    {{- end }}
{{- end }}

{{/* A Kubernetes quantity, such as 1500m or 4Gi, as a number. */}}
{{- define "micefleet.quantity" -}}
{{- $units := dict "" 1 "m" 1e-3 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 -}}
{{- $unit := regexFind "[a-zA-Z]*$" (toString .) -}}
{{- mulf (toString . | trimSuffix $unit) (get $units $unit) -}}
{{- end }}
