"""The flags that several commands share, and the ways in which any flag may be written."""
