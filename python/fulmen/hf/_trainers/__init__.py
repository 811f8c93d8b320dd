"""What `prepare` adds to a trainer."""
