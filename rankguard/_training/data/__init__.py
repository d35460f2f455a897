"""Whether the ranks train on the data that they should."""
