"""What runs in the Jupyter kernel, beside the untrusted code."""
