"""Weight averaging with Flower's stock FedAvg and FedProx strategies, on a network that matches the data."""
