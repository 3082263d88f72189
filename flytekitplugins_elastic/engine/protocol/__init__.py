"""The job's rules, as pure functions: no socket, thread, clock or torch."""
