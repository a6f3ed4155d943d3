"""How models write reasoning and tool calls. No other package names a format."""

from tritok.formats.calls import CALL_FORMATS
from tritok.formats.reasoning import REASONING_FORMATS

# What --tool-parser and --reasoning-parser take.
TOOL_PARSERS = tuple(sorted(CALL_FORMATS))
REASONING_PARSERS = tuple(REASONING_FORMATS)
