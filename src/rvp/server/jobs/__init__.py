"""Jobs, their tasks and attempts, and their logs."""
