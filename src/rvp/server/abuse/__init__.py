"""The blocklist, scan rules, abuse cases and connection records."""
