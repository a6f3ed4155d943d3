"""How models write reasoning and tool calls: the data, and the one parser that reads it."""

from tritok.formats.spec import CALL_FORMATS, REASONING_FORMATS

# What --tool-parser and --reasoning-parser take.
TOOL_PARSERS = tuple(sorted(CALL_FORMATS))
REASONING_PARSERS = tuple(REASONING_FORMATS)
