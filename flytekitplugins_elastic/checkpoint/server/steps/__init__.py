"""The work that moves a step between memory, peers and the blob store."""
