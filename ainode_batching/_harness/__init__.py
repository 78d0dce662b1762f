"""The benchmark, the demo and local clusters. No other part of the product imports them."""
