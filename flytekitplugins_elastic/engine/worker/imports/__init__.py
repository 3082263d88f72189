"""Importing libraries ahead of a program, in such a way that the program cannot tell."""
