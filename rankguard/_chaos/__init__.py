"""Permuting gathers on purpose, and searching for the sites whose order matters."""
