"""Two commands for whoever has a GPU or a TPU. They need no network."""
