"""Opens this model with its sparse attention. It needs the fulmen package."""

from fulmen.hf import remote_code

globals().update(remote_code())
