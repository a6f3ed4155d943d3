"""Grammars for guides that tritok writes. They are built as xgrammar's structural tags, and can be turned into EBNF."""
