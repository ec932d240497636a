"""An optimizer's counts and slots. State belongs to a variable, and not to a position."""
