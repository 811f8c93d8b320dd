"""Runs the layers of one forward pass, with its observers and its loss."""
