"""Everything that knows about flytekit."""
