"""Operations that couple the ranks' rows, so that the gradient is that of one process."""
