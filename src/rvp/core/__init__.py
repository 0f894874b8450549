"""Pure rules. No I/O: time, ids and randomness are arguments."""
