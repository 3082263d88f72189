apiVersion: v1
kind: Service
metadata:
  name: etcd
spec:
  selector:
    app.kubernetes.io/name: flyte-elastic-etcd
  ports:
    - {name: client, port: 2379}
---
apiVersion: v1
kind: Service
metadata:
  name: etcd-peers
spec:
  clusterIP: None
  publishNotReadyAddresses: true # No member is ready until it has found another.
  selector:
    app.kubernetes.io/name: flyte-elastic-etcd
  ports:
    - {name: peer, port: 2380}
