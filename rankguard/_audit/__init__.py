"""What runs beside the program: ranks compare their records through the store."""
