"""Training at 20 tokens a weight, on text that does not repeat, at several sizes."""
