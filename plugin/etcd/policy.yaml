apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: etcd
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: flyte-elastic-etcd
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels:
              flyte-elastic/etcd-client: "true"
      ports:
        - port: 2379
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: flyte-elastic-etcd
      ports:
        - port: 2380
