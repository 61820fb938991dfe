"""A plan as a file for another program: `plan --format`."""
