"""A Python-based back end, which runs inside a real Triton. `headrace triton-backend` installs it."""
