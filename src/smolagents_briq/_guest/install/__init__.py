"""The kernel's Python environment, and installing packages in it."""
