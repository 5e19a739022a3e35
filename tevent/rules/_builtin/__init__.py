"""The built-in rules. `tevent.rules` exports them."""
