"""Ids -> events. A reply passes through the decoder, the parser, the stop strings and the filters, in that order."""
