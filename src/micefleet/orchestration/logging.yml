# Prefect's logging for `micefleet run` and `serve`: our lines on the console, and run logs to its API.
version: 1
disable_existing_loggers: false
handlers:
  console: {class: micefleet.logs.Handler}
  api: {class: prefect.logging.handlers.APILogHandler}
loggers:
  micefleet: {level: INFO}
  prefect: {level: "${PREFECT_LOGGING_LEVEL}"}
  prefect.flow_runs: {handlers: [api]}
  prefect.task_runs: {handlers: [api]}
  prefect.server: {level: ERROR}
  prefect._internal: {level: ERROR}
root: {level: WARNING, handlers: [console]}
