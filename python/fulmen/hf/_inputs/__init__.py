"""What transformers gives a forward pass, in fulmen's terms: its tokens, masks and cache."""
