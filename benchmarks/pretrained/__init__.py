"""Continued pretraining: what is gained on a new kind of text, and what is forgotten of the old."""
