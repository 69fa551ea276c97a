"""Sites in real processes: what faults cost, what a round costs, and the race."""
