"""The runtime of each framework. Importing one imports its framework."""
