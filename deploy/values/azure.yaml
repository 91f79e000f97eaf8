# AKS, with Workload Identity. The managed identity needs Storage Blob Data Contributor on the containers,
# and a federated credential for system:serviceaccount:NAMESPACE:micefleet.
serviceAccount:
  name: micefleet
  annotations:
    azure.workload.identity/client-id: 00000000-0000-0000-0000-000000000000
env:
  AZURE_STORAGE_ACCOUNT_NAME: mylake

# The workers, and their disks, exist only during runs.
autoscaler: {enabled: true}

runner:
  podLabels: {azure.workload.identity/use: "true"}
worker:
  podLabels: {azure.workload.identity/use: "true"}
  replicas: 8
  scratch: {size: 100Gi, storageClass: managed-csi-premium}
prefect:
  server:
    persistence: {storageClass: managed-csi}
