"""A folder's way into the sandbox and back through a review: what goes, what has changed, and applying that."""
