"""What an optimizer keeps for each param: its forms, and how it is made, converted and loaded."""
