"""Physical threats to images: stickers, turns and bad light."""
