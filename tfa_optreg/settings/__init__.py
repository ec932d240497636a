"""An optimizer's arguments: their present values, and what they mean for each variable."""
