"""What training adds around the forward pass of fulmen.hf._inference."""
