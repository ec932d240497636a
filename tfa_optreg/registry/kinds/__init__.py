"""The three kinds of class that we make: for a rule, for a wrapper, and for groups."""
