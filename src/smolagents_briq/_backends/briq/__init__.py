"""Sandboxes in briq's cloud."""
