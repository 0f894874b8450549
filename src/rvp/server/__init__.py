"""The platform: API, gateway and scheduler. Needs the `server` extra."""
