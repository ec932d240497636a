"""The templates for the classes that we make: for a rule, for a wrapper, and for groups."""
