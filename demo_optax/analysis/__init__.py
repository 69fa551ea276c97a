"""What a step sends, and how the optimizer is doing."""
