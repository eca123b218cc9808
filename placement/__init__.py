"""Where a replica's ranks run: the bundles it asks for, the order of its ranks and the device of each."""
