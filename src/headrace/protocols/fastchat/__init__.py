"""A model worker of FastChat: its routes, and its reports to the controller."""
