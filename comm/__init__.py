"""Groups of ranks, and every exchange between them."""
