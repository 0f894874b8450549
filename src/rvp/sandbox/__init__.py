"""Images, and the isolation that a stranger's job runs in."""
