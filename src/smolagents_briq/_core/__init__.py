"""A sandbox's lifecycle, the task that owns it, and the channel to it. Nothing here knows smolagents."""
