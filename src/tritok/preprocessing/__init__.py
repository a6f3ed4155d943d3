"""Request -> prompt, in three steps: validate (`request`), normalise (`messages`), encode (`pipeline`)."""
