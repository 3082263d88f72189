# Three members, for Elastic(rdzv_backend="etcd-v3", rdzv_endpoint="etcd.flyte-elastic.svc:2379").
# It has no TLS and no login. The NetworkPolicy admits the namespaces labelled flyte-elastic/etcd-client=true.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: flyte-elastic
resources:
  - namespace.yaml
  - services.yaml
  - members.yaml
  - policy.yaml
