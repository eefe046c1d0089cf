"""Models: `blocks` is what they are made of, and each file in `families` composes those, helped by `reading`."""
