"""Notices a long wait, asks every rank where it is, and works out who waits for whom."""
