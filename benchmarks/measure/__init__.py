"""Takes the measurements. Nothing here formats them."""
