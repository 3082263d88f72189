"""What runs in the agent: its loop, its workers' processes and their output."""
