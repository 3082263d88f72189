"""One node: its agent, its warm process and its workers."""
