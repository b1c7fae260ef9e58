"""What cannot be told by looking at a model, and is decided once by running it."""
