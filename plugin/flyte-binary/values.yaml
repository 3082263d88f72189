# Enables the `pytorch` task plugin in the flyte-binary chart (1.16).
# Helm replaces lists: this one is the chart's default and pytorch, so add any other plugin that you use.
configuration:
  inline: # Flyte reads this last, so it overrules the chart's `enabled_plugins`.
    tasks:
      task-plugins:
        enabled-plugins: [container, sidecar, k8s-array, connector-service, echo, pytorch]
        default-for-task-types:
          pytorch: pytorch
