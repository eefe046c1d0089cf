"""What the operator gives, checked and put in the engine's terms: arguments, and the model that they name."""
