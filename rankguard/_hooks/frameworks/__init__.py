"""One adapter for each training framework. An adapter is silent where it cannot tell."""
