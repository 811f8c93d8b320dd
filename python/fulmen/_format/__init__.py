"""The saved formats, which fulmen.hf writes and both it and fulmen.vllm read. docs/saving.md
describes them."""
