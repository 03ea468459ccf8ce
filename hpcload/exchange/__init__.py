"""Keep the ranks' models equal: gradients, replicas, servers, federated means and streams."""
