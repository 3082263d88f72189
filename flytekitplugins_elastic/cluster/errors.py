"""What the command line reports in one line."""


class ClusterError(Exception):
    """Names the cause and its fix."""


class InvalidTaskError(ClusterError):
    """Flyte or the operator would not turn this task into a running job."""


class UnreachableError(ClusterError):
    """There is no API server to ask, or it does not accept our credentials."""


class ForbiddenError(ClusterError):
    pass


class NotFoundError(ClusterError):
    pass


class NoCrdError(ClusterError):
    pass


class RejectedError(ClusterError):
    """The API server, or one of its webhooks, finds an object invalid."""


class ConflictError(ClusterError):
    """The object exists already."""
