"""Goals, and the search strategies that reach them."""
