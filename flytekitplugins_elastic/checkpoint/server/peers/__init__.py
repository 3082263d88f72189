"""How the servers of a job's nodes talk to each other."""
