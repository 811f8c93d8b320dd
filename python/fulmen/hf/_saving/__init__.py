"""The saved formats: whole models, PEFT adapters, and the indexers alone."""
