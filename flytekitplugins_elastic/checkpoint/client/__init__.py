"""The part of checkpointing that runs in workers."""
