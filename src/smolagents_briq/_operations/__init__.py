"""What a ready sandbox can do."""
