"""Models that would be wrong with new indexers, though nothing in their structure shows it.

test/hf/families/test_every_family.py finds them.
"""

# By the language model's model_type without its "_text": what it has.
REFUSED = {
    **dict.fromkeys(["falcon", "nemotron", "stablelm"], "layers that do not pass **kwargs on"),
    **dict.fromkeys(["diffllama", "dory"], "attention that runs more than once in a layer"),
    "inkling": "a position bias",
    "jamba": "a recurrence that loses its state between chunks",
    "minimax": "linear attention that runs on across documents",
    "moshi": "a window that only its cache applies",
    "musicgen_melody_decoder": "several codebooks for each token",
    "recurrent_gemma": "a cache of its own kind",
    "zaya": "a convolution inside its attention",
}
