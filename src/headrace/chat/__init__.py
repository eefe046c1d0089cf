"""The one chat layer: a conversation goes in, and ordered events come out. A protocol only spells them."""
