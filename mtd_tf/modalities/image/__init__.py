"""Images: uint8 pixels, optionally behind a secret XOR key."""
