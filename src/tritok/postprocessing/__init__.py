"""Ids -> events. A reply passes through the decoder, the stop filter and the parsers, in that order."""
