apiVersion: v2
name: micefleet
description: Nightly multiple imputation on a Dask cluster, scheduled by Prefect
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
