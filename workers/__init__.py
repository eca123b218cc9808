"""One rank of a replica: its device state, its step and its link to the others."""
