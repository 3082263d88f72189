"""The front end for flytekit: task types, their template, a worker's context, and storing the result."""
