"""All that knows a smolagents agent: its runs, its sandboxes and its callbacks."""
