"""The parts of the examples that read, train and write Hugging Face models."""
