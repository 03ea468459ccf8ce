"""Exchange models between ranks: replica checks, parameter server, federated mean and streams."""
