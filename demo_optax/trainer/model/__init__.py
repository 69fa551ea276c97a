"""A Hugging Face model: its files, its architecture, its weights and its arithmetic."""
