from mcp.server.fastmcp import FastMCP

server = FastMCP("arithmetic", log_level="ERROR")


@server.tool()
def add(a: int, b: int | None = None) -> int:
    """Adds two numbers."""
    return a + (b or 0)


if __name__ == "__main__":
    server.run()
