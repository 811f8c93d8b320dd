"""Opens saved models, by fulmen.hf.from_pretrained or by an Auto class."""
