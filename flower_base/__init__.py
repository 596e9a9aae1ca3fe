"""What both methods share: the protocol, its transports, storage, cryptography, file readers and serving."""
