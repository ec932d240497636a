"""What the middle floors may ask of an API and of a framework. `hosts/` has the answers."""
