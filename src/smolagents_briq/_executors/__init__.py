"""The executor, the blocking wrapper above it, and the two public classes above both."""
