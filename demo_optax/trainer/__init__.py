"""What `demo-optax` trains with. Its interface is that command, and it uses only the public API."""
