# GKE, with Workload Identity. The Google account needs roles/storage.objectUser on the buckets, and must
# grant roles/iam.workloadIdentityUser to PROJECT.svc.id.goog[NAMESPACE/micefleet].
serviceAccount:
  name: micefleet
  annotations:
    iam.gke.io/gcp-service-account: micefleet@my-project.iam.gserviceaccount.com

# The workers, and their disks, exist only during runs.
autoscaler: {enabled: true}

worker:
  replicas: 8
  scratch: {size: 100Gi, storageClass: premium-rwo}
prefect:
  server:
    persistence: {storageClass: standard-rwo}
