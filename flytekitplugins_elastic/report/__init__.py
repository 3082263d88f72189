"""The run report: events go in, and a timeline and a page come out."""
