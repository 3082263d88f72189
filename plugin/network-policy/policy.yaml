# torch's store and collectives have no login, so only the pods' own namespace may connect to them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: flyte-elastic-training
spec:
  podSelector:
    matchLabels:
      training.kubeflow.org/operator-name: pytorchjob-controller
  policyTypes: [Ingress]
  ingress:
    # Every port: the rendezvous is on 23456, but workers and checkpoint peers take ephemeral ones.
    - from:
        - podSelector: {}
