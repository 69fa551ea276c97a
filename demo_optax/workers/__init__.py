"""Running a transformation on the workers of a mesh."""
