"""`rankguard status`: asks a running job's ranks what they are doing. It needs no torch."""
