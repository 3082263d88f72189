apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: flyte-elastic-flyte-core
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: flyte-elastic-backend
subjects:
  # The chart's own rules already allow this. The binding is for those who have narrowed them.
  - kind: ServiceAccount
    namespace: flyte
    name: flytepropeller
