"""The ways in which the ranks' sums become their mean."""
