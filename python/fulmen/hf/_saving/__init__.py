"""Saves a model or an adapter with its indexers, and loads weights into attached ones."""
