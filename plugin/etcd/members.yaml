apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: etcd
spec:
  replicas: 3
  serviceName: etcd-peers
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: flyte-elastic-etcd
  template:
    metadata:
      labels:
        app.kubernetes.io/name: flyte-elastic-etcd
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # The Service would add ETCD_* variables, which etcd reads as flags.
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    app.kubernetes.io/name: flyte-elastic-etcd
      containers:
        - name: etcd
          image: registry.k8s.io/etcd:3.5.21-0
          command: [etcd]
          args:
            - --name=$(POD)
            - --data-dir=/data/etcd
            - --listen-client-urls=http://0.0.0.0:2379
            - --listen-peer-urls=http://0.0.0.0:2380
            - --advertise-client-urls=http://$(POD).etcd-peers.$(NAMESPACE).svc:2379
            - --initial-advertise-peer-urls=http://$(POD).etcd-peers.$(NAMESPACE).svc:2380
            - "--initial-cluster=\
              etcd-0=http://etcd-0.etcd-peers.$(NAMESPACE).svc:2380,\
              etcd-1=http://etcd-1.etcd-peers.$(NAMESPACE).svc:2380,\
              etcd-2=http://etcd-2.etcd-peers.$(NAMESPACE).svc:2380"
            - --auto-compaction-retention=1h # Without it, old revisions fill the quota.
          env:
            - name: POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
          ports:
            - {name: client, containerPort: 2379}
            - {name: peer, containerPort: 2380}
          readinessProbe:
            httpGet: {path: /health, port: client}
            periodSeconds: 5
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
  # A member that lost its data could not rejoin by itself.
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 4Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: etcd
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: flyte-elastic-etcd
