"""From the user's data to sequences: sources, formats, documents, corpus and sequences, in turn."""
