"""The HTTP proxy through which a sandbox reaches the hosts in `LocalBackend(network=[...])`."""
