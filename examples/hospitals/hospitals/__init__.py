"""ON-OC between hospitals."""
