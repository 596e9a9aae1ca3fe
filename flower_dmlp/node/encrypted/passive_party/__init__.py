"""A passive party: it multiplies its feature matrix F by vectors that the label holder encrypts, and learns nothing."""
