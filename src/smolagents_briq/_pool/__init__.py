"""A pool of warm sandboxes: its bookkeeping, and the pool that acts on that."""
