"""Process and file plumbing that the server and the agent both need."""
