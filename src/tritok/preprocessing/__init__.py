"""Request -> prompt, in four steps: validate, normalise, encode, plan. `pipeline` calls them in turn."""
