"""What runs in the warm process, in supervisors and in workers."""
