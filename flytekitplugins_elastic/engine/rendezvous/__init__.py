"""How nodes reach each other: the stores, the heartbeats, and torch's handler interface."""
