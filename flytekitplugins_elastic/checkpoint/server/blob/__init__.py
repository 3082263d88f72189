"""The blob store, and what a job keeps in it."""
