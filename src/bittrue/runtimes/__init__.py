"""Running exported files, and comparing them with the simulation."""
