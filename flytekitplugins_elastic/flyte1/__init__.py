"""The front end for flytekit: task types, their template, a worker's context, and storing the result."""

WORKER_LIBRARIES = (
    "flytekit",
    "flytekitplugins_elastic.flyte1.script",
    "flytekitplugins_elastic.flyte1.warm_up",
    "flytekitplugins_elastic.checkpoint.client.session",
)
