"""How far a loader has come: its passes, the steps that consume their batches, and its loops."""
