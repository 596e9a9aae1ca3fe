"""Class models. A node fits one to each of its classes, and a model maps a probe to a reconstruction error."""
