"""The protocol between the server and the nodes: messages, their serialization, and the interfaces of a method."""
