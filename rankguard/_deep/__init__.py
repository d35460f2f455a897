"""Deep mode: checks that cost more, or that reach into the program."""
