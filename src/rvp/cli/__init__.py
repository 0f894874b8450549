"""The `rvp` command."""
