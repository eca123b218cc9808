"""One rank of a replica: its device state, its step and its sockets to the others."""
