# yaml-language-server: $schema=../job.schema.json
# The least that a job needs. Paths start from this file's folder. To try it:
#   micefleet demo --write flows/jobs/data/clinic.parquet
#   micefleet run flows/jobs/laptop.yaml
input: data/clinic.parquet
output: data/imputed/date={date}/
pool:
  pressure:
    formula: sbp ~ age + bmi + smoker + pain
