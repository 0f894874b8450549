"""Saving /checkpoint while a job runs, and restoring it on the next machine."""
