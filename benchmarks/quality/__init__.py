"""Training quality on a small workload: the recipe, and the papers' experiments."""
