"""The tile codec."""
