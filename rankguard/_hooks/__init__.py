"""The only code that knows torch's private API. It turns what torch does into plain events."""
