"""A job's way to the internet, and to nothing else."""
