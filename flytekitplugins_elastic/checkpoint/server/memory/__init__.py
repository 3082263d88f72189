"""What a node holds in its own memory, and where each part belongs."""
