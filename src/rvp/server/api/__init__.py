"""The REST application that gathers the features' routes."""
