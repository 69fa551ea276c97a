"""Keys, records, bytes, heartbeats and older formats. It knows nothing of training."""
