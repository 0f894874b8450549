"""Pushed images and checkpoints."""
