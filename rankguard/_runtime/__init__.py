"""The job, its calls and the audit's thread. It alone wires the other packages together."""
