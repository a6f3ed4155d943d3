"""How models write reasoning and tool calls. No other package names a format."""
