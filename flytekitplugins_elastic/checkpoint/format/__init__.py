"""How checkpoints lie in memory and travel over sockets."""
