# EKS, with an IAM role for the service account. The role needs s3:ListBucket, s3:GetObject, s3:PutObject,
# s3:DeleteObject and s3:AbortMultipartUpload, and must trust system:serviceaccount:NAMESPACE:micefleet.
serviceAccount:
  name: micefleet
  annotations:
    eks.amazonaws.com/role-arn: arn:aws:iam::111122223333:role/micefleet
env:
  AWS_REGION: eu-west-1

# The workers, and their disks, exist only during runs.
autoscaler: {enabled: true}

worker:
  replicas: 8
  scratch: {size: 100Gi, storageClass: gp3}
prefect:
  server:
    persistence: {storageClass: gp3}
