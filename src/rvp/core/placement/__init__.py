"""Choosing machines for tasks: filter, score and pick."""
