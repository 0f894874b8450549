"""Places queued tasks, and ends the attempts that went silent."""
