"""The front end for flytekit: task types, their template, a worker's context, and storing the result."""

WORKER_LIBRARIES = (
    "flytekitplugins_elastic.flyte1.script",  # First, since a branch with no warm process to fork imports only that.
    "flytekit",  # It is loaded by then, but a head start compares where each package of this list comes from.
    "flytekitplugins_elastic.flyte1.warm_up",
    "flytekitplugins_elastic.checkpoint.client.session",
)
