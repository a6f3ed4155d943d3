"""Images and audio in messages: parts -> files -> pixels and samples -> the ids and arrays of a prompt."""
