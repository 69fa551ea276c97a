"""Array maths with no collectives."""
