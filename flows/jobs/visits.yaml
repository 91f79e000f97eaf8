# yaml-language-server: $schema=../job.schema.json
# Every night at 02:30, impute yesterday's clinic visits and publish them if they pass the gates.
name: visits
input: s3://lake/visits/date={date}/
output: s3://lake/imputed/visits/date={date}/

schedule:
  cron: "30 2 * * *"
  timezone: Europe/Amsterdam
  days_back: 1
wait:
  marker: _SUCCESS
  timeout_minutes: 180

m: 10
seed: 0
columns:
  patient: {kind: id}
  clinic: {kind: nominal, levels: [east, north, south]}
  smoker: {kind: binary, levels: [no, yes]}
  pain: {kind: ordinal, levels: [none, mild, moderate, severe]}
  bmi: {bounds: [10, 80]}

contract:
  min_rows: 500
  columns:
    patient: text
    clinic: text
    age: number
    smoker: text
    bmi: number
    pain: text
    sbp: number

pool:
  pressure:
    formula: sbp ~ age + bmi + smoker + pain
  smoking:
    formula: smoker ~ age + clinic
    family: binomial
    exponentiate: true

checks:
  convergence: fail
  findings: warn
  missing_information: {action: warn, max: 0.7}
  missing_rate_jump: {action: fail, max: 0.1, nights: 7}

exports:
  - to: s3://lake/completed/visits/date={date}/

alerts:
  webhook_env: MICEFLEET_ALERT_WEBHOOK
retries:
  times: 2
  delay_seconds: 30
