"""Back ends: each runs one step of one batch on one kind of device."""
