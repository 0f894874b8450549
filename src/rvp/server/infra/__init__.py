"""What the features stand on: database, bus, blob store and keys."""
