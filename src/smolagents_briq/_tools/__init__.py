"""How an agent's tools reach the code: rebuilt in the sandbox, or served from this process."""
