"""Slots in fewer bits, and weights that are rounded at random. A rule sees neither."""
