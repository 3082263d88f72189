apiVersion: v1
kind: Namespace
metadata:
  name: flyte-elastic
  labels:
    pod-security.kubernetes.io/enforce: restricted
