"""Training over a rate-limited link between two network namespaces."""
