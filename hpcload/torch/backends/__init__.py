"""Where a model's gradients are summed: in host memory, on its device, or by FSDP."""
