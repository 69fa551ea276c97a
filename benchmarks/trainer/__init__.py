"""The command's speed: beside transformers, in starting, and in preparing data."""
