# The whole stack on one machine, with an S3 server. docs/operations.md walks through it.
#   export MICEFLEET_PASSWORD=...    for Prefect (user admin) and S3 (access key micefleet)
#   docker compose -f deploy/compose.yaml up --build --detach
name: micefleet

x-password: &password ${MICEFLEET_PASSWORD:?choose a password for Prefect and S3}

x-s3-keys: &s3-keys
  AWS_ACCESS_KEY_ID: micefleet
  AWS_SECRET_ACCESS_KEY: *password

x-common: &common
  # /tmp outlives a rebuild of the image, and compiled kernels must not.
  NUMBA_CACHE_DIR: /dev/shm/kernels
  DO_NOT_TRACK: "1"
  PREFECT_SERVER_ANALYTICS_ENABLED: "false"
  PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY: "false"
  PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS: "false"

x-flows: &flows
  <<: [*common, *s3-keys]
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_REGION: us-east-1
  DASK_SCHEDULER_ADDRESS: tcp://scheduler:8786
  PREFECT_API_URL: http://prefect:4200/api
  PREFECT_API_AUTH_STRING: admin:${MICEFLEET_PASSWORD}
  PREFECT_UI_URL: http://localhost:4200
  MICEFLEET_ALERT_WEBHOOK:

x-role: &role
  image: micefleet:0.2.0
  pull_policy: never
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  volumes: [/tmp]
  restart: unless-stopped

services:
  s3:
    image: chrislusf/seaweedfs:4.18
    command: mini -dir=/data -admin.ui=false -webdav=false
    environment: *s3-keys
    volumes: ["lake:/data"]
    ports: ["127.0.0.1:8333:8333"]
    restart: unless-stopped

  prefect:
    <<: *role
    build: {context: .., dockerfile: deploy/Dockerfile}
    command: prefect server start --host 0.0.0.0 --port 4200
    environment:
      <<: *common
      PREFECT_HOME: /var/lib/prefect
      PREFECT_SERVER_API_AUTH_STRING: admin:${MICEFLEET_PASSWORD}
      PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE: prefect.server.concurrency.lease_storage.filesystem
      PREFECT_SERVER_UI_API_URL: /api
      PREFECT_SERVER_UI_STATIC_DIRECTORY: /tmp/ui
    volumes: [/tmp, "history:/var/lib/prefect"]
    ports: ["127.0.0.1:4200:4200"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:4200/api/health')"]
      interval: 5s
      start_period: 2m

  # Dask's ports run code for anyone who reaches them, so none is published.
  scheduler:
    <<: *role
    command: dask scheduler --host scheduler --no-dashboard
    environment:
      <<: *common
      DASK_DISTRIBUTED__SCHEDULER__WORK_STEALING: "False"

  worker:
    <<: *role
    command: dask worker --nthreads 1 --memory-limit 0.9 --local-directory /tmp/dask --no-dashboard
    environment:
      <<: *flows
      DASK_DISTRIBUTED__NANNY__PRE_SPAWN_ENVIRON: "{'MALLOC_TRIM_THRESHOLD_': None}"
      # Blocks are not Dask's to spill, so a worker that paused would never go on.
      DASK_DISTRIBUTED__WORKER__MEMORY__TARGET: "False"
      DASK_DISTRIBUTED__WORKER__MEMORY__SPILL: "False"
      DASK_DISTRIBUTED__WORKER__MEMORY__PAUSE: "False"
    mem_limit: ${MICEFLEET_WORKER_MEMORY:-2g}
    scale: 2
    depends_on: [scheduler]

  runner:
    <<: *role
    command: micefleet serve /etc/micefleet/job.yaml
    environment: *flows
    volumes:
      - /tmp
      - type: bind
        source: ${MICEFLEET_JOB:-../flows/jobs/visits.yaml}
        target: /etc/micefleet/job.yaml
        read_only: true
    depends_on:
      prefect: {condition: service_healthy}
      s3: {condition: service_started}
      worker: {condition: service_started}

volumes:
  lake:
  history:
