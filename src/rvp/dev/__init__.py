"""A whole platform on one computer, for trying RVP out and for its tests."""
