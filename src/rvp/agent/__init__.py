"""The program on a provider's PC."""
