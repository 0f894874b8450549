"""Providers' PCs: enrolment, rules and presence."""
