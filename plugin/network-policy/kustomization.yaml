# Apply it to each namespace where tasks run: kubectl apply -k plugin/network-policy -n PROJECT-DOMAIN
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - policy.yaml
