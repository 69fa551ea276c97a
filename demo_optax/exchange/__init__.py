"""Compressed averages across workers."""
