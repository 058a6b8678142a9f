"""Threads, event loops and background tasks. Nothing here knows of sandboxes."""
