"""Python values as bytes, with no pickle."""
