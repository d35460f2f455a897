"""Functions from what was sent and what arrived to problems. They never communicate."""
