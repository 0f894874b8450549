"""What crosses the wire: the agent link and the REST API."""
