"""The parts of train_lm.py that are not its training step."""
