"""The front end for flytekit: task types, their template, a worker's context, and storing the result."""

WORKER_LIBRARIES = (
    "flytekitplugins_elastic.flyte1.script",  # First, since a branch with no warm process to fork imports only that.
    "flytekitplugins_elastic.checkpoint.client.session",
)
