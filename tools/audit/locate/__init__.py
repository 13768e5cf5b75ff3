"""Finding where data is trained on, or why it is not."""
