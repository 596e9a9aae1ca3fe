"""All cryptographic code. It is independent of both methods."""
