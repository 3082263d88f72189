# For Flyte's service account. It watches jobs, creates them, patches their finalizers and deletes them.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: flyte-elastic-backend
rules:
  - apiGroups: [kubeflow.org]
    resources: [pytorchjobs]
    verbs: [get, list, watch, create, patch, delete]
---
# For `flyte-elastic status`. Bind it in the namespaces where a person's tasks run.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: flyte-elastic-viewer
rules:
  - apiGroups: [kubeflow.org]
    resources: [pytorchjobs]
    verbs: [list]
  - apiGroups: [""]
    resources: [pods, events]
    verbs: [list]
---
# For `flyte-elastic scale` as well. The subresource changes a job's size and nothing else.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: flyte-elastic-scaler
rules:
  - apiGroups: [kubeflow.org]
    resources: [pytorchjobs]
    verbs: [list]
  - apiGroups: [""]
    resources: [pods, events]
    verbs: [list]
  - apiGroups: [kubeflow.org]
    resources: [pytorchjobs/scale]
    verbs: [patch]
