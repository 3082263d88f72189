"""The part of checkpointing that runs in the agent."""
