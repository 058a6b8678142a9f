"""What a snapshot holds, and how each part is saved and loaded.

The kernel uses `saving` and `loading`, for the variables. The supervisor uses `files` and `moves`.
"""
