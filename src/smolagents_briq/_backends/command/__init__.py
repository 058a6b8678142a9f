"""Sandboxes behind a command such as `ssh` or `docker run -i`. The host's side needs neither Linux nor POSIX."""
