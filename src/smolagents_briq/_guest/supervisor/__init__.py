"""The process that takes the host's requests, and runs and stops the kernel."""
