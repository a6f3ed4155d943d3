"""Text to ids and back, for each kind of vocabulary file."""
