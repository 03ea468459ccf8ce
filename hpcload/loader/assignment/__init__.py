"""How the ranks share each global batch of an order."""
