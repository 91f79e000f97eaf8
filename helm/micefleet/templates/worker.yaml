{{- if not .Values.scheduler.externalAddress -}}
{{- $resources := .Values.worker.resources -}}
{{- $cpu := $resources.limits.cpu | default (dig "requests" "cpu" 1 $resources) -}}
{{- $processes := include "micefleet.quantity" $cpu | floor | int | max 1 -}}
{{- $share := divf (include "micefleet.quantity" $resources.limits.memory) $processes -}}
{{- if lt $share 1073741824.0 -}}
{{- fail (printf "worker.resources.limits.memory is %v, under 1Gi for each of the pod's %d processes (one for each CPU); raise it or lower the CPUs." $resources.limits.memory $processes) -}}
{{- end -}}

{{- $env := include "micefleet.env.flows" . | fromYaml -}}
{{- /* Dask's trim threshold returns every freed array to the kernel, to be faulted in again. */ -}}
{{- $_ := set $env "DASK_DISTRIBUTED__NANNY__PRE_SPAWN_ENVIRON" "{'MALLOC_TRIM_THRESHOLD_': None}" -}}
{{- /* Blocks are not Dask's to spill, so a worker that paused would never go on. */ -}}
{{- range list "TARGET" "SPILL" "PAUSE" -}}
  {{- $_ := set $env (printf "DASK_DISTRIBUTED__WORKER__MEMORY__%s" .) "False" -}}
{{- end -}}
{{- /* An emptyDir shows the node's whole disk, and its limit misses files with no name. A tenth is for other files. */ -}}
{{- $scratch := divf (include "micefleet.quantity" .Values.worker.scratch.size) $processes -}}
{{- $_ := set $env "MICEFLEET_SCRATCH_BYTES" (mulf $scratch 0.9 | int64 | toString) -}}
{{- /* The last tenth of the memory is for the nanny, which must act before the kernel does. */ -}}
{{- $args := list "dask" "worker" "--protocol" (include "micefleet.daskProtocol" .) "--host" "[$(POD_IP)]"
    "--nworkers" (toString $processes) "--nthreads" "1" "--memory-limit" (mulf $share 0.9 | int64 | toString)
    "--local-directory" "/tmp/dask" "--death-timeout" "120" "--no-dashboard" "--dashboard-address" "*:8787" -}}
{{ include "micefleet.deployment" (dict "root" . "role" "worker" "values" .Values.worker "args" $args "env" $env
    "httpPort" 8787 "health" "/health" "handlesData" true "usesDask" true "usesPrefect" true "servesMetrics" true
    "scaled" (.Values.autoscaler).enabled) }}
{{- end }}
