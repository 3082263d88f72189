apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: flyte-elastic-flyte-binary
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: flyte-elastic-backend
subjects:
  # Of a release named flyte-backend. For another, `flyte-elastic doctor` prints the command that binds it.
  - kind: ServiceAccount
    namespace: flyte
    name: flyte-backend-flyte-binary
