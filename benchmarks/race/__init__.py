"""headrace against the peers that pip can install."""
