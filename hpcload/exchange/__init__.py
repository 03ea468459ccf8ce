"""Keep the ranks' models equal: replicas, servers, federated means and streams."""
