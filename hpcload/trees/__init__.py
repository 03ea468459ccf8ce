"""Walk nested containers (pytrees), and treat NumPy's, PyTorch's and JAX's arrays alike."""
