"""An ON-OC node, which fits, stores and queries the models of its classes. `handler` is the entry point."""
