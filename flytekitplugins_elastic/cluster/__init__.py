"""Kubernetes and the Kubeflow operator."""
