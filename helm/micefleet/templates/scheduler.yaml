{{- if not .Values.scheduler.externalAddress -}}
{{- $env := include "micefleet.env.dask" . | fromYaml -}}
{{- /* Stealing moves tasks away from the worker that holds their blocks. */ -}}
{{- $_ := set $env "DASK_DISTRIBUTED__SCHEDULER__WORK_STEALING" "False" -}}
{{- /* The default routes also show logs and proxy to the workers, without authentication. */ -}}
{{- $_ := set $env "DASK_DISTRIBUTED__SCHEDULER__HTTP__ROUTES" "['distributed.http.health', 'distributed.http.scheduler.prometheus']" -}}
{{- /* Dask takes no IPv6 address for its HTTP port, but the host * stands for every address of both kinds. */ -}}
{{- $args := list "dask" "scheduler" "--protocol" (include "micefleet.daskProtocol" .) "--host" "[$(POD_IP)]" "--port" "8786"
    "--no-dashboard" "--dashboard-address" "*:8787" -}}
{{ include "micefleet.deployment" (dict "root" . "role" "scheduler" "values" .Values.scheduler "args" $args "env" $env
    "httpPort" 8787 "health" "/health" "usesDask" true "servesMetrics" true) }}
---
{{ include "micefleet.service" (list . "scheduler" (dict "tcp" 8786 "http" 8787)) }}
{{- end }}
