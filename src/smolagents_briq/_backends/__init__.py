"""Where a sandbox comes from. A backend starts the guest and carries messages, which it never reads."""
